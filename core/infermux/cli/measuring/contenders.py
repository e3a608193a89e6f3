"""The backends and weight types to set side by side."""

from collections.abc import Sequence
from typing import Annotated, Any, get_args

import attrs
import typer

from infermux.contract.errors import ConfigError
from infermux.contract.fields import normal_key, suggest
from infermux.contract.settings import Weights
from infermux.loading.config import Config
from infermux.loading.registry import Registry, State

BackendsFlag = Annotated[
    str | None,
    typer.Option(
        metavar="LIST", help="Such as onnxruntime,openvino/int4. Default: the backends that are ready."
    ),
]


@attrs.frozen
class Contender:
    backend: str
    weights: str = "auto"

    def __str__(self) -> str:
        return self.backend if self.weights == "auto" else f"{self.backend}/{self.weights}"

    def configured(self, config: Config) -> Config:
        """Without the prefix cache, which would find a repeated prompt."""
        changes: dict[str, Any] = attrs.asdict(self) | {"prefix_cache_bytes": 0}
        changed = config.with_settings(attrs.evolve(config.settings, **changes))
        layers = zip(changed.layers, config.layers, strict=True)
        return attrs.evolve(
            changed, layers=tuple(attrs.evolve(new, session=old.session) for new, old in layers)
        )


def name_contenders(listed: str | None, config: Config, registry: Registry) -> Sequence[Contender]:
    """Flags narrow the field. A config file's backend and weights do not: they are what is being chosen."""
    flags = config.layers[-1].engine
    if (backend := flags.get("backend", "auto")) != "auto":
        if listed is not None:
            raise ConfigError("Give either --backend or --backends.")
        listed = backend
    names = _ready(registry) if listed is None else listed.split(",")
    return [_parse(name, flags.get("weights", "auto"), registry) for name in names]


def _ready(registry: Registry) -> list[str]:
    return [name for name in registry.by_priority if registry.status(name).state is State.READY]


def _parse(text: str, default_weights: str, registry: Registry) -> Contender:
    backend, slash, weights = (part.strip().lower() for part in text.partition("/"))
    if normal_key(backend) not in registry.names:
        raise ConfigError(f"No installed backend is named '{backend}'. {suggest(backend, registry.names)}")
    if slash and weights not in get_args(Weights):
        raise ConfigError(f"--backends: '{weights}' is no weight type. {suggest(weights, get_args(Weights))}")
    return Contender(normal_key(backend), weights or default_weights)
