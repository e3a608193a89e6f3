import json
from pathlib import Path
from typing import Annotated

import typer

from infermux.cli.flags import ConfigFlag, JsonFlag
from infermux.cli.terminal import note, size
from infermux.loading.config import read_config
from infermux.models.store import ModelStore

app = typer.Typer()
CacheDirFlag = Annotated[Path | None, typer.Option(help="Where converted models are kept.")]


@app.callback(invoke_without_command=True)
def _cache(
    context: typer.Context,
    cache_dir: CacheDirFlag = None,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List and clear converted models. Downloads lie in the hub's own cache: see `hf cache`."""
    context.obj = (cache_dir, config, as_json)
    if context.invoked_subcommand is None:
        list_entries(context)


@app.command("list")
def list_entries(
    context: typer.Context,
    cache_dir: CacheDirFlag = None,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the converted models."""
    store = _store(context, cache_dir, config)
    entries = store.entries()
    if as_json or context.obj[2]:
        listed = [{**entry.key, "bytes": entry.size, "path": str(entry.path)} for entry in entries]
        print(json.dumps({"cache_dir": str(store.root), "entries": listed}, ensure_ascii=False))
        return
    for entry in entries:
        backend, weights, model = (entry.key.get(name, "") for name in ("backend", "weights", "model"))
        print(f"{size(entry.size):>9}  {backend:12} {weights:8} {model}")
    note(f"{size(sum(entry.size for entry in entries))} in {store.root}")


@app.command()
def clear(context: typer.Context, cache_dir: CacheDirFlag = None, config: ConfigFlag = None) -> None:
    """Remove the converted models. Each is converted again when it is next used."""
    store = _store(context, cache_dir, config)
    print(f"Freed {size(store.clear())} in {store.root}")


def _store(context: typer.Context, cache_dir: Path | None, config: Path | None) -> ModelStore:
    """The flags may stand before the subcommand too."""
    settings = read_config(config or context.obj[1], {"cache_dir": cache_dir or context.obj[0]}).settings
    return ModelStore(settings.cache_dir)
