"""Reads a safetensors checkpoint one tensor at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import read_json
from infermux.contract.operations import Matrix
from infermux.contract.protocols import Floats

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


class Checkpoint:
    def __init__(
        self, main: Path, on_read: Callable[[int, int], object] | None = None, *, config: str = "config.json"
    ) -> None:
        """`on_read(done, total)` counts tensors. `config` names the file that says what they should be."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._main = main
        self._on_read = on_read
        self._config = config
        self._used: set[str] = set()
        self._read: set[str] = set()
        self._tensors: dict[str, tuple[Path, str]] = {}
        for path in _shards(main):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - Not a dict.
                    tensor = file.get_slice(name)
                    self.shapes[name] = tuple(tensor.get_shape())
                    self._tensors[name] = (path, tensor.get_dtype())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, shape: tuple[int, ...]) -> Floats:
        self._require(name, shape)
        return self._stacked([name])

    def vector(self, name: str, size: int) -> Floats:
        return self.tensor(name, (size,))

    def matrix(self, parts: Sequence[tuple[str, int]], inputs: int, *, sensitive: bool = False) -> Matrix:
        """The tensors of these `(name, outputs)` as one matrix, so that one product does for all."""
        for name, outputs in parts:
            self._require(name, (outputs, inputs))
        names = [name for name, _ in parts]
        return Matrix(
            name=stacked_name(names),
            shape=(sum(outputs for _, outputs in parts), inputs),
            load=lambda: self._stacked(names),
            sensitive=sensitive,
        )

    def require_all_used(self, prefix: str) -> None:
        """Refuse tensors under `prefix` that nothing asked for: such a variant would run wrongly."""
        unused = (name for name in self.shapes if name.startswith(prefix) and name not in self._used)
        # Old checkpoints store their rope frequencies, which the config gives too.
        if name := next((name for name in unused if not name.endswith(".inv_freq")), None):
            raise ModelError(
                f"{self._main} holds the tensor {name}, for which its {self._config} has no use."
            )

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise ModelError(f"{self._main} lacks the tensor {name}, which its {self._config} calls for.")
        found, (_, data_type) = self.shapes[name], self._tensors[name]
        if found != shape or data_type not in _FLOAT_TYPES:
            raise ModelError(
                f"{name} in {self._main} is {data_type} {list(found)}, but its {self._config} calls for "
                f"floats {list(shape)}."
            )
        self._used.add(name)

    def _stacked(self, names: Sequence[str]) -> Floats:
        parts = []
        for name in names:
            path, data_type = self._tensors[name]
            if data_type == "BF16":
                import ml_dtypes  # noqa: F401 - Teaches NumPy bfloat16, which takes most of a second.
            # Opened each time: a mapping that stayed open would keep all that was read in memory.
            with _opened(path) as file:
                parts.append(file.get_tensor(name))
        values: Floats = np.concatenate(parts, dtype=np.float32, casting="unsafe")
        if not np.isfinite([values.min(), values.max()]).all():
            raise ModelError(f"{' or '.join(names)} in {self._main} holds NaN or infinite weights.")
        self._read.update(names)
        if self._on_read:
            self._on_read(len(self._read), len(self._tensors))
        return values


def stacked_name(tensors: Iterable[str]) -> str:
    return "+".join(tensors)


def _shards(main: Path) -> list[Path]:
    if main.suffix != ".json":
        return [main]
    with reraised_as(ModelError, f"{main} is not an index of shards"):
        return [main.with_name(name) for name in sorted(set(read_json(main)["weight_map"].values()))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import safetensors  # Imported late: a model that is already converted starts without it.

    message = f"{path.resolve()} is missing, truncated or not safetensors; delete it and fetch it again"
    with reraised_as(ModelError, message), safetensors.safe_open(path, framework="numpy") as file:
        yield file
