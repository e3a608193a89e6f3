"""Chooses the backend, the device and the model's files, and says why. It downloads no weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import attrs

from infermux.contract.backend import GRAPH_REMEDY, Backend, Device
from infermux.contract.errors import (
    BackendUnavailableError,
    DeviceUnavailableError,
    ModelError,
    UnsupportedFeatureError,
)
from infermux.contract.fields import normal_key, suggest
from infermux.contract.settings import EngineSettings
from infermux.loading.config import Config
from infermux.loading.kinds import ENCODER_KINDS, Kind, require_kind
from infermux.loading.registry import Registry, State, states_more
from infermux.loading.speeds import faster_than
from infermux.models.encoders.folder import main_models
from infermux.models.gguf.refusal import UnconvertedError
from infermux.models.layout import DIFFUSION, PIPER, Found, choose_model
from infermux.models.sources import Source, open_source

T = TypeVar("T")
_UNAVAILABLE = (BackendUnavailableError, DeviceUnavailableError)


@attrs.frozen(kw_only=True)
class Selection:
    settings: EngineSettings
    backend: Backend
    device: Device
    source: Source
    model: Found
    reason: str
    skipped: tuple[str, ...]


def first_that_runs(
    config: Config, registry: Registry, use: Callable[[Selection], T], *, by_speed: bool = True
) -> T:
    """`use` the first of the config's targets that this machine can run, or else its plain settings."""
    if not (targets := config.targets):
        return _use_first_able(config.settings, config.kind, registry, (), use, by_speed)
    for number, target in enumerate(targets, 1):
        registry.refuse_misspelling(
            normal_key(target.backend), f"{config.file or 'arguments'}, target {number}"
        )
    skipped: list[str] = []
    kinds = set()
    # A target that suits the chat model may be unable to run another pipeline.
    reasons_to_skip = (*_UNAVAILABLE, UnsupportedFeatureError) if config.kind else _UNAVAILABLE
    for number, target in enumerate(targets, 1):
        try:
            return _use_first_able(target, config.kind, registry, tuple(skipped), use, by_speed)
        except reasons_to_skip as error:
            skipped.append(f"target {number} ({target.backend} on {target.device}): {error}")
            kinds.add(type(error))
    kind = DeviceUnavailableError if DeviceUnavailableError in kinds else BackendUnavailableError
    raise kind("\n  ".join(["No target can run on this machine.", *skipped]))


def _use_first_able(
    settings: EngineSettings,
    kind: Kind | None,
    registry: Registry,
    skipped: tuple[str, ...],
    use: Callable[[Selection], T],
    by_speed: bool,
) -> T:
    """Only the files tell who can run a model, so `auto` moves on from a backend that refuses it."""
    if settings.backend != "auto":
        return use(_select(settings, kind, registry, skipped, {}))
    refusals: dict[str, Exception] = {}
    first_refusal: Exception | None = None
    while True:
        try:
            usual = _select(settings, kind, registry, skipped, refusals)
        except _UNAVAILABLE as error:
            raise first_refusal or error from None
        prefers = by_speed and (kind is None or kind in ENCODER_KINDS)
        for selection in _faster_first(usual, kind, registry, refusals) if prefers else [usual]:
            is_usual = selection.backend is usual.backend
            try:
                return use(selection)
            except (*_UNAVAILABLE, ModelError, UnsupportedFeatureError) as error:
                is_refusal = isinstance(
                    error, UnconvertedError if kind else (UnconvertedError, UnsupportedFeatureError)
                )
                if is_usual and not is_refusal:
                    raise
                refusals[normal_key(selection.backend.name)] = error
                first_refusal = first_refusal or (error if is_usual else None)


def _faster_first(
    usual: Selection, kind: Kind | None, registry: Registry, refusals: dict[str, Exception]
) -> Iterator[Selection]:
    """Ends with the `usual` backend, so whatever that loads still loads."""
    name, reason = normal_key(usual.backend.name), usual.reason
    for preferred in faster_than(name, usual.device, usual.settings, registry):
        why = " ".join([f"auto: {preferred.reason}.", *_passed_over(refusals)])
        if preferred.backend == name:
            reason = why
        elif preferred.backend not in refusals:
            with suppress(*_UNAVAILABLE):
                device = _device(
                    preferred.backend, attrs.evolve(usual.settings, device=preferred.device), registry
                )
                backend = registry.backends[preferred.backend]
                if device.kind == usual.device.kind and usual.model.format in _formats(backend, device, kind):
                    yield attrs.evolve(usual, backend=backend, device=device, reason=why)
    yield attrs.evolve(usual, reason=reason)


def _passed_over(refusals: Mapping[str, Exception]) -> list[str]:
    return [f"{name} was passed over: {error}" for name, error in refusals.items()]


def _select(
    settings: EngineSettings,
    kind: Kind | None,
    registry: Registry,
    skipped: tuple[str, ...],
    unable: Mapping[str, Exception],
) -> Selection:
    is_auto = settings.backend == "auto"
    source = None
    passed_over: list[Exception] = []
    for name in registry.by_priority if is_auto else [normal_key(settings.backend)]:
        if name in unable:
            passed_over.append(ModelError(*_passed_over({name: unable[name]})))
            continue
        try:
            device = _device(name, settings, registry)
        except _UNAVAILABLE as error:
            passed_over.append(error)
            continue
        backend = registry.backends[name]
        formats = _formats(backend, device, kind)
        if kind and not formats:
            lacking = "encoders" if kind in ENCODER_KINDS else "ONNX graphs"
            refusal = f"{backend.name} ({device.name}) runs no {lacking}, so no {kind.name}. {GRAPH_REMEDY}"
            passed_over.append(UnsupportedFeatureError(refusal))
            continue
        source = source or open_source(settings, {f for b in registry.backends.values() for f in b.formats})
        models = main_models(source.models()) if kind in ENCODER_KINDS else source.models()
        if model := choose_model(models, formats, source.name):
            reason = f"auto: the first ready backend for {model.format} models on {device.name}."
            return Selection(
                settings=settings,
                backend=backend,
                device=device,
                source=source,
                model=model,
                reason=" ".join([reason, *map(str, passed_over)]) if is_auto else "It was asked for by name.",
                skipped=skipped,
            )
        if kind or models[0].format in (PIPER, DIFFUSION):
            require_kind(kind, source, models[0], lambda *_: None)
        passed_over.append(_wrong_format(backend, formats, source, models, registry))
    raise _summary(passed_over, settings) if is_auto else passed_over[0]


def _formats(backend: Backend, device: Device, kind: Kind | None) -> Sequence[str]:
    """Those in which the backend runs that kind of model there."""
    if kind is None:
        return backend.formats
    if kind in ENCODER_KINDS:
        return (
            backend.encoder_formats(device)
            if states_more(backend)
            else ["onnx"] * backend.runs_graphs(device)
        )
    return [kind.format] * backend.runs_graphs(device)


def _device(name: str, settings: EngineSettings, registry: Registry) -> Device:
    if name not in registry.names:
        raise BackendUnavailableError(
            f"No installed backend is named '{name}'. {suggest(name, registry.names)}"
        )
    status = registry.status(name)
    if status.state is not State.READY:
        kind = DeviceUnavailableError if status.state is State.NO_DEVICE else BackendUnavailableError
        raise kind(str(status))
    wanted = settings.device
    family, _, index = wanted.partition(":")
    matches = [d for d in status.devices if family in ("auto", d.kind, d.name.partition(":")[0])]
    if index:
        # A name with an index is the runtime's own; otherwise the index counts devices of that kind.
        numbered = any(":" in device.name and device.name.startswith(family) for device in matches)
        names = (wanted, wanted.removesuffix(":0"))
        matches = [d for d in matches if d.name in names] if numbered else matches[int(index) :][:1]
    if not matches:
        found = ", ".join(device.name for device in status.devices if not device.emulated) or "none"
        cause = registry.backends[name].why_missing(family)
        raise DeviceUnavailableError(
            f"{status.name} has no device '{wanted}' here; it has: {found}. {cause}".strip()
        )
    device = min(matches, key=lambda device: device.emulated)
    if device.emulated and not settings.allow_emulation:
        raise DeviceUnavailableError(
            f"The only '{wanted}' device of {name} here is emulated on the CPU ({device.description}). "
            "Install the real device's driver, or set allow_emulation for tests."
        )
    return device


def _wrong_format(
    backend: Backend, formats: Sequence[str], source: Source, models: list[Found], registry: Registry
) -> ModelError:
    held = sorted({model.format for model in models})
    able = [other.name for other in registry.backends.values() if set(other.formats).intersection(held)]
    remedy = f"Use the backend {' or '.join(able)}" if able else "Install a plugin for that format"
    return ModelError(
        f"{backend.name} loads {' and '.join(formats)} models, and {source.name} is in the "
        f"{' and '.join(held)} format. {remedy}, or the original checkpoint."
    )


def _summary(errors: list[Exception], settings: EngineSettings) -> Exception:
    kinds = {type(error) for error in errors}
    kind = DeviceUnavailableError if DeviceUnavailableError in kinds else BackendUnavailableError
    heading = f"No backend can run {settings.model} on device '{settings.device}'."
    return kind(" ".join([heading, *map(str, errors)]))
