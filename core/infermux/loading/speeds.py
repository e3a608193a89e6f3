"""Which backends are faster: as `infermux bench` measured them here, or else as their authors did."""

import json
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import attrs
import cattrs
import psutil

from infermux.contract.backend import Device
from infermux.contract.settings import EngineSettings
from infermux.loading.registry import Registry, states_more
from infermux.models.store import ModelStore

_VERSION = 1


@attrs.frozen(kw_only=True)
class Measurement:
    backend: str
    device: str
    weights: str
    request_ms: float


@attrs.frozen(kw_only=True)
class _Saved:
    version: int
    #: By machine, since a cache may be shared, and then by model. The latest is last.
    machines: dict[str, dict[str, list[Measurement]]]


@attrs.frozen(kw_only=True)
class Preference:
    backend: str
    device: str
    reason: str


def save_measurements(settings: EngineSettings, measurements: Iterable[Measurement]) -> Path:
    machines, path = _read(settings), _path(settings)
    models = machines.setdefault(_machine(), {})
    models.pop(str(settings.model), None)
    models[str(settings.model)] = list(measurements)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(attrs.asdict(_Saved(version=_VERSION, machines=machines))), encoding="utf-8")
    return path


def faster_than(name: str, device: Device, settings: EngineSettings, registry: Registry) -> list[Preference]:
    """Fastest first, on the same kind of device. The first may be `name` itself, with the reason."""
    models = _read(settings).get(_machine(), {})
    weights = "int8" if settings.weights == "auto" else settings.weights
    for model in sorted(models, key=lambda model: model == str(settings.model))[::-1]:
        rows = [x for x in models[model] if x.weights == weights and x.backend in registry.by_priority]
        if len(rows) > 1 and any((x.backend, x.device) == (name, device.name) for x in rows):
            reason = f"the fastest that `infermux bench` measured on this machine, with {model}"
            rows.sort(key=lambda row: row.request_ms)
            return _up_to(name, (Preference(backend=x.backend, device=x.device, reason=reason) for x in rows))
    if _speed(registry, name, device) is None:
        return []
    speeds = {other: speed for other in registry.by_priority if (speed := _speed(registry, other, device))}
    reason = f"the fastest that was measured on this kind of {device.kind.upper()}"
    ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
    return _up_to(name, (Preference(backend=x, device=device.name, reason=reason) for x in ranked))


def _up_to(name: str, ranked: Iterator[Preference]) -> list[Preference]:
    preferences = list(ranked)
    return preferences[: [x.backend for x in preferences].index(name) + 1]


def _speed(registry: Registry, name: str, device: Device) -> float | None:
    backend = registry.backends[name]
    with suppress(Exception):  # Its runtime is missing or broken, as its status says.
        return backend.measured_speed(device) if states_more(backend) else None
    return None


def _read(settings: EngineSettings) -> dict[str, dict[str, list[Measurement]]]:
    """Like the rest of the cache, it counts for nothing if it is damaged."""
    with suppress(OSError, ValueError, TypeError, cattrs.BaseValidationError):
        saved = cattrs.structure(json.loads(_path(settings).read_bytes()), _Saved)
        return saved.machines if saved.version == _VERSION else {}
    return {}


def _path(settings: EngineSettings) -> Path:
    return ModelStore(settings.cache_dir).root / "bench.json"


def _machine() -> str:
    return f"{platform.node()}, {platform.machine()}, {psutil.cpu_count()} CPUs"
