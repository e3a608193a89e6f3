"""Fetching, listing and removing the models on this machine."""

import json
import os
import pkgutil
from pathlib import Path
from typing import Annotated, Any

import typer

from infermux.cli.flags import CacheDirFlag, ConfigFlag, JsonFlag, ModelArgument, with_model_argument
from infermux.cli.terminal import note, open_engine, open_pipeline, progress_display, show, show_table, size
from infermux.contract.errors import ModelError
from infermux.contract.fields import suggest
from infermux.loading.config import Config, read_config
from infermux.loading.inventory import LocalModel, local_models, remove_converted
from infermux.loading.kinds import kind_of_model, repository_of
from infermux.loading.registry import Registry
from infermux.models import hub
from infermux.models.store import ModelStore


@with_model_argument
def pull(name: ModelArgument = None, *, config: Config) -> None:
    """Download, convert and compile a model of any kind, so that it then starts at once and offline."""
    registry = Registry.installed()
    settings = next(iter(config.targets), config.settings)
    with progress_display() as progress:
        kind = kind_of_model(settings, {f for b in registry.backends.values() for f in b.formats}, progress)
    if kind is None:
        with open_engine(config) as engine:
            show(f"{engine.info.model} is ready for {engine.info.backend} on {engine.info.device}.")
        return
    with open_pipeline(config.as_kind(kind), pkgutil.resolve_name(kind.pipeline)) as pipeline:
        show(f"{settings.model} is ready for {pipeline.backend} on {pipeline.device}.")


def list_models(cache_dir: CacheDirFlag = None, config: ConfigFlag = None, as_json: JsonFlag = False) -> None:
    """List the models that are here: their kind, their size on disk, and the backends they are ready for."""
    models = local_models(_store(cache_dir, config))
    if as_json:
        show(json.dumps({"models": list(map(_described, models))}, ensure_ascii=False))
    elif models:
        rows = [
            [
                m.name,
                m.kind,
                _size(m.download_bytes),
                _size(m.converted_bytes),
                ", ".join(sorted(m.ready_for)),
            ]
            for m in models
        ]
        show_table([["MODEL", "KIND", "DOWNLOAD", "CONVERTED", "READY FOR"], *rows])
    else:
        note("No model is here yet. Fetch one with: infermux pull MODEL")


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `infermux list` names them.")],
    downloads: Annotated[
        bool, typer.Option("--downloads", help="Remove the download too, which other programs may share.")
    ] = False,
    cache_dir: CacheDirFlag = None,
    config: ConfigFlag = None,
) -> None:
    """Remove a model's converted copies. A folder of your own is never touched."""
    store = _store(cache_dir, config)
    known = {download.repository: LocalModel(name=download.repository) for download in hub.downloads()}
    known |= {model.name: model for model in local_models(store)}
    for model in [_find(name, known) for name in names]:
        freed = remove_converted(store, model) + (hub.remove_download(model.name) if downloads else 0)
        show(f"Freed {size(freed)} of {model.name}.")
        if model.download_bytes and not downloads:
            note(f"Its download of {size(model.download_bytes)} stays. --downloads removes that too.")


def _find(name: str, known: dict[str, LocalModel]) -> LocalModel:
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 - As a load spells it.
    local = str(path.parent if path.is_file() else path)
    hub_id = name[5:] if name[:5].upper() == "HF://" else name
    if found := known.get(str(path)) or known.get(local) or known.get(hub_id):
        return found
    if (repository := repository_of(hub_id)) in known:
        raise ModelError(f"rm removes all files of a repository, not one. For that, name {repository}.")
    raise ModelError(f"Nothing of '{name}' is here. {suggest(name, list(known)) if known else ''}".strip())


def _described(model: LocalModel) -> dict[str, Any]:
    return {
        "model": model.name,
        "kind": model.kind,
        "bytes": model.download_bytes + model.converted_bytes,
        "download_bytes": model.download_bytes,
        "converted_bytes": model.converted_bytes,
        "backends": sorted(model.ready_for),
    }


def _size(count: int) -> str:
    return size(count) if count else "-"


def _store(cache_dir: Path | None, config: Path | None) -> ModelStore:
    return ModelStore(read_config(config, {"cache_dir": cache_dir}).settings.cache_dir)
