import json
from pathlib import Path

import typer

from infermux.cli.flags import CacheDirFlag, ConfigFlag, JsonFlag
from infermux.cli.terminal import note, progress_display, show, show_table, size
from infermux.contract.errors import ModelError
from infermux.loading.config import read_config
from infermux.loading.inventory import local_models, source_of
from infermux.models.store import ModelStore
from infermux.models.store_entry import Entry

app = typer.Typer()


@app.callback(invoke_without_command=True)
def _cache(
    context: typer.Context,
    cache_dir: CacheDirFlag = None,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List, verify and clear what was converted and compiled. For downloads, see `list` and `rm`."""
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
        listed = [
            {**entry.key, "kind": _what(entry), "bytes": entry.size, "path": str(entry.path)}
            for entry in entries
        ]
        print(json.dumps({"cache_dir": str(store.root), "entries": listed}, ensure_ascii=False))
        return
    models, rows = local_models(store), []
    for entry in entries:
        users = ", ".join(model.name for model in models if entry in model.entries) or "(no model now)"
        facts = (entry.key.get(name, "any") for name in ("backend", "device"))
        rows.append([size(entry.size), _what(entry), *facts, entry.key.get("weights", "-"), users])
    if rows:
        show_table([["SIZE", "WHAT", "BACKEND", "DEVICE", "WEIGHTS", "MODEL"], *rows])
    note(f"{size(sum(entry.size for entry in entries))} in {store.root}")


@app.command()
def clear(context: typer.Context, cache_dir: CacheDirFlag = None, config: ConfigFlag = None) -> None:
    """Remove the converted models. Each is converted again when it is next used."""
    store = _store(context, cache_dir, config)
    print(f"Freed {size(store.clear())} in {store.root}")


@app.command()
def verify(context: typer.Context, cache_dir: CacheDirFlag = None, config: ConfigFlag = None) -> None:
    """Read every file, and remove the entries that are damaged. Each is built again when it is next used."""
    store = _store(context, cache_dir, config)
    damage = dict.fromkeys(store.unreadable(), "a file is missing or has another size")
    entries, sound = store.entries(), 0
    with progress_display() as progress:
        for done, entry in enumerate(entries):
            progress("verify", done, len(entries))
            if changed := entry.changed_files(thorough=True):
                damage[entry.path] = f"{', '.join(changed)} changed ({entry.key.get('model')})"
            else:
                sound += bool(entry.digests)
    for folder, cause in damage.items():
        show(f"{folder} is damaged: {cause}.")
    show(f"Sound entries: {sound}")
    if unchecked := sum(not entry.digests for entry in entries):
        show(f"Entries from an earlier release, of which only the sizes are known: {unchecked}")
    if damage:
        store.remove(damage)
        raise ModelError(f"Damaged entries were removed: {len(damage)}. They are built again when next used.")


def _what(entry: Entry) -> str:
    if source_of(entry) is None:
        return "compiled library"
    if "compiled for" in entry.key:
        return "compiled model"
    if "linked" in entry.key:
        return "links to a download"
    if entry.key.get("part") == "gguf header":
        return "GGUF's config and tokenizer"
    if "part" in entry.key:
        return f"{entry.key['part']} encoder"
    return "Whisper graphs" if "whisper" in entry.key else "converted weights"


def _store(context: typer.Context, cache_dir: Path | None, config: Path | None) -> ModelStore:
    """The flags may stand before the subcommand too."""
    settings = read_config(config or context.obj[1], {"cache_dir": cache_dir or context.obj[0]}).settings
    return ModelStore(settings.cache_dir)
