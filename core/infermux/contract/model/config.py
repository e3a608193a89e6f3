"""A checkpoint's `config.json`, read so that a wrong value is refused by its name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from infermux.contract.errors import ModelError
from infermux.contract.operations import Function

_MOST_LAYERS = 1024
# transformers' names.
_FUNCTIONS: dict[str, Function] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


class ModelConfig(Mapping[str, Any]):
    """The keys of a `config.json`. Its methods refuse a value of the wrong kind with `ModelError`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def with_defaults(self, **defaults: Any) -> "ModelConfig":
        """For keys that the file leaves out. They should be those of transformers' config class."""
        return ModelConfig({**defaults, **self._values})

    def replace(self, **changes: Any) -> "ModelConfig":
        return ModelConfig({**self._values, **changes})

    def section(self, key: str) -> "ModelConfig":
        """A nested object, such as `text_config`."""
        if not isinstance(values := self.get(key), Mapping):
            raise self._malformed(key, "an object")
        return ModelConfig(values)

    def count(self, key: str, *, if_unset: int | None = None, most: int = 2**31 - 1) -> int:
        """`if_unset` stands for a key that is missing or null."""
        value = if_unset if self.get(key) is None else self[key]
        if type(value) is not int or not 0 < value <= most:
            raise self._malformed(key, f"a whole number from 1 to {most}")
        return value

    def positive(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise self._malformed(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            raise self._malformed(key, "true or false")
        return bool(self.get(key))

    def function(self, key: str) -> Function:
        """An activation function."""
        if self.get(key) not in _FUNCTIONS:
            raise ModelError(f"{key} '{self.get(key)}' in config.json is not supported")
        return _FUNCTIONS[self[key]]

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=_MOST_LAYERS)

    def per_layer(self, key: str, default: Callable[[int], Any]) -> list[Any]:
        """The list under `key`, or else `default(index)` for each layer."""
        if (values := self.get(key)) is None:
            return [default(index) for index in range(self.layers)]
        if not isinstance(values, list) or len(values) < self.layers:
            raise ModelError(
                f"config.json is malformed: {key} needs an entry for each of {self.layers} layers"
            )
        return values[: self.layers]

    def layer_types(self, known: tuple[str, ...], default: Callable[[int], str]) -> list[str]:
        """Each layer's type, which must be among those `known` to the family."""
        kinds = self.per_layer("layer_types", default)
        if unknown := [kind for kind in kinds if kind not in known]:
            raise ModelError(f"'{unknown[0]}' in the layer_types of config.json is not supported")
        return kinds

    def _malformed(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"config.json is malformed: {key} is {self.get(key)!r:.40}, not {wanted}")
