"""From settings to an engine."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import attrs

from infermux.contract.backend import Backend, Catalog, LoadRequest
from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.fields import normal_key, parse, parse_fields
from infermux.contract.protocols import Engine, Progress
from infermux.loading import machine
from infermux.loading.config import Config, read_config
from infermux.loading.draft import draft_settings, require_consistent_drafting
from infermux.loading.encoders import fetch_modules
from infermux.loading.inventory import CHAT, recorded
from infermux.loading.kinds import ENCODER_KINDS, Kind, require_kind
from infermux.loading.registry import Registry, states_more
from infermux.loading.selection import Selection, first_that_runs
from infermux.loading.self_check import require_right_answers
from infermux.models.conversion import checking_for, require_known_version
from infermux.models.gguf.naming import GGUF
from infermux.models.gguf.opening import with_side_files
from infermux.models.layout import CHECKPOINT, side_files, weight_files
from infermux.models.store import ModelStore
from infermux.models.vision import convert_vision

T = TypeVar("T")


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    on_progress: Progress | None = None,
    **settings: Any,
) -> Engine:
    """Load a model, downloading and converting it on first use.

    `settings` win over `INFERMUX_*` variables, which win over the TOML file `config`. They have the file's
    names, its tables `session`, `backends` and `targets` included. `on_progress(stage, done, total)`
    follows downloads and conversions.
    """
    return load_engine(read_config(config, {"model": model, **settings}), Registry.installed(), on_progress)


def load_engine(config: Config, registry: Registry, on_progress: Progress | None = None) -> Engine:
    for settings in config.targets or [config.settings]:
        require_consistent_drafting(settings)

    def create(backend: Backend, request: LoadRequest) -> Engine:
        require_right_answers(request, "chat")
        if request.settings.draft_model is None:
            return backend.create_engine(request)
        draft = load_engine(config.with_settings(draft_settings(request)), registry, request.progress)
        with ExitStack() as on_failure:
            on_failure.callback(draft.close)
            engine = backend.create_engine(attrs.evolve(request, draft=draft))
            on_failure.pop_all()
        return engine

    return with_request(config, registry, on_progress, recorded(create, CHAT))


def convert(
    config: Config, registry: Registry, on_progress: Progress | None = None, *, by_speed: bool = True
) -> tuple[Path, Path | None]:
    """The cache's folders with the checkpoint in the backend's own format, and with any vision encoder."""

    def run(backend: Backend, request: LoadRequest) -> tuple[Path, Path | None]:
        _require_checkpoint(request)
        return backend.convert(request), convert_vision(request)

    return with_request(config, registry, on_progress, run, by_speed=by_speed)


def compile_libraries(
    config: Config, registry: Registry, machines: Sequence[str], on_progress: Progress | None = None
) -> dict[str, Path]:
    """The cache's file with the converted checkpoint's native code, for each kind of machine."""

    def run(backend: Backend, request: LoadRequest) -> dict[str, Path]:
        _require_checkpoint(request)
        compile = (type(backend) if states_more(backend) else Backend).compile_library
        return {machine: compile(backend, request, machine) for machine in machines}

    return with_request(config, registry, on_progress, run)


def _require_checkpoint(request: LoadRequest) -> None:
    if request.model.format not in (CHECKPOINT, GGUF):
        raise ModelError(f"{request.model.name} is already in the {request.model.format} format.")


def backend_options(config: Config, registry: Registry) -> dict[str, Any]:
    """Each installed backend's options, checked whether or not that backend is the one to run."""
    tables: dict[str, dict[str, Any]] = {name: {} for name in registry.backends}
    for layer in config.layers:
        for name, table in layer.backends.items():
            source = f"{layer.source}, [backends.{name}]"
            if name not in registry.backends:
                registry.refuse_misspelling(name, source)
                continue
            cls = registry.backends[name].options
            for key, value in parse_fields(cls, table, source).items():
                tables[name][key] = (
                    layer.folder / value if layer.folder and isinstance(value, Path) else value
                )
                if not layer.trusted and attrs.fields_dict(cls)[key].metadata.get("loads_native_code"):
                    raise ConfigError(
                        f"{source}: '{key}' loads native code, so it is refused in a file that was only "
                        "found in the working folder. If you trust it, name it with --config or config=."
                    )
    return tables


class _CallbackFailed(BaseException):
    """Carries the exception of a user's callback past the handlers that name a runtime's."""


def with_request(
    config: Config,
    registry: Registry,
    on_progress: Progress | None,
    use: Callable[[Backend, LoadRequest], T],
    *,
    by_speed: bool = True,
) -> T:
    options = backend_options(config, registry)

    def progress(stage: str, done: int, total: int) -> None:
        try:
            if on_progress is not None:
                on_progress(stage, done, total)
        except Exception as error:
            raise _CallbackFailed(error) from None

    def attempt(selection: Selection) -> T:
        backend, settings = selection.backend, selection.settings
        with reraised_as(ModelError, f"The {backend.name} backend cannot load {settings.model}"):
            checked: Any = parse(
                backend.options, options[normal_key(backend.name)], f"[backends.{backend.name}]"
            )
            with checking_for(backend.name, registry.catalog):
                _fetch(selection, config.kind, registry.catalog, progress)
            require_known_version(model := selection.source.describe(selection.model))
            store = ModelStore(settings.cache_dir)
            if _is_lone_file(selection):
                model = with_side_files(model, store)
            request = LoadRequest(
                settings=settings,
                model=model,
                backend=backend.name,
                device=selection.device,
                threads=settings.threads or machine.default_threads(),
                kv_cache_bytes=settings.kv_cache_bytes or machine.default_kv_cache_bytes(),
                options=checked,
                store=store,
                progress=progress,
                session_defaults=config.session,
                reason=selection.reason,
                skipped=selection.skipped,
                graph_loader=backend.load_graph if backend.runs_graphs(selection.device) else None,
                catalog=registry.catalog,
                encoder_loader=backend.load_encoder if states_more(backend) else None,
                default_weights=backend.default_weights(selection.device) if states_more(backend) else "int8",
            )
            return use(backend, request)

    try:
        return first_that_runs(config, registry, attempt, by_speed=by_speed)
    except _CallbackFailed as failure:
        error = failure.args[0]
    raise error


def _is_lone_file(selection: Selection) -> bool:
    """A plugin for API 1.0 reads a GGUF file by itself, perhaps with the files beside it."""
    return selection.model.format == GGUF and states_more(selection.backend)


def _fetch(selection: Selection, kind: Kind | None, catalog: Catalog, progress: Progress) -> None:
    source, model, backend = selection.source, selection.model, selection.backend
    require_kind(kind, source, model, progress)
    if not _is_lone_file(selection):
        source.fetch(side_files(model, source.files), progress)
    if kind in ENCODER_KINDS:
        fetch_modules(source, model, catalog, progress)
    if kind:
        source.fetch(weight_files(model, source.files), progress)
        return
    if model.format == CHECKPOINT:
        files = source.describe(model)
        if files.find("config.json") is None:
            raise ModelError(f"{source.name} has no config.json beside its weights.")
        backend.check_checkpoint(source.name, files.read_json("config.json"))
    more = backend.select_files(str(model.main), sorted(source.files))
    source.fetch([*more, *weight_files(model, source.files)], progress)
