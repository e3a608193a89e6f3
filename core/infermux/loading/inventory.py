"""Which models are on this machine, and which backends they are ready for.

Entries of the cache may serve several models, as a compiled library does. So each load leaves a record of
the entries that it used, and a model is ready for a backend while all of those are there.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import attrs
import cattrs

from infermux.contract.backend import Backend, LoadRequest
from infermux.contract.errors import ModelError
from infermux.loading.kinds import kind_among
from infermux.models import hub
from infermux.models.layout import find_models, is_complete
from infermux.models.sources import list_folder
from infermux.models.store import ModelStore, name_in_store
from infermux.models.store_entry import Entry

T = TypeVar("T")
CHAT = "chat"
_RECORDS = "loaded"


@attrs.frozen(kw_only=True)
class _Record:
    model: str
    kind: str
    backend: str
    main_file: str
    fingerprint: str
    #: Another release converts and compiles anew.
    release: str
    entries: tuple[str, ...]


@attrs.define(kw_only=True)
class LocalModel:
    #: A hub id, or a folder.
    name: str
    kind: str = CHAT
    download_bytes: int = 0
    entries: list[Entry] = attrs.Factory(list)
    #: The backends on which it starts with nothing to fetch, convert or compile.
    ready_for: set[str] = attrs.Factory(set)

    @property
    def converted_bytes(self) -> int:
        return sum(entry.size for entry in self.entries)


def recorded(create: Callable[[Backend, LoadRequest], T], kind: str) -> Callable[[Backend, LoadRequest], T]:
    """`create`, leaving a record of each load that succeeds."""

    def create_and_record(backend: Backend, request: LoadRequest) -> T:
        created = create(backend, request)
        store, model = request.store, request.model
        if isinstance(store, ModelStore) and (store.used or model.revision):
            record = _Record(
                model=name_in_store(model),
                kind=kind,
                backend=backend.name,
                main_file=str(model.path),
                fingerprint=model.fingerprint,
                release=_release(),
                entries=tuple(sorted(store.used)),
            )
            with suppress(OSError):  # The cache may be read-only.
                _write(store, record)
        return created

    return create_and_record


def local_models(store: ModelStore) -> list[LocalModel]:
    """What has been converted or loaded, and each download that holds a model in a known format."""
    entries = {entry.path.name: entry for entry in store.entries()}
    downloads = {download.repository: download for download in hub.downloads()}
    models: dict[str, LocalModel] = {}
    for name, download in downloads.items():
        if kind := _kind_in(download.snapshots[0]):
            models[name] = LocalModel(name=name, kind=kind)
    for _, record in _records(store):
        present = [entries[name] for name in record.entries if name in entries]
        if present or record.model in downloads:
            model = models.setdefault(record.model, LocalModel(name=record.model))
            model.kind = record.kind
            model.entries += [entry for entry in present if entry not in model.entries]
            is_current = len(present) == len(record.entries) and record.release == _release()
            if is_current and os.path.exists(record.main_file):  # noqa: PTH110
                model.ready_for.add(record.backend)
    # What is compiled from a model may name it as it was typed, or not at all.
    converted = (
        entry.key for entry in entries.values() if source_of(entry) and "compiled for" not in entry.key
    )
    sources = {key["fingerprint"]: key["model"] for key in converted if "fingerprint" in key}
    sources |= {record.fingerprint: record.model for _, record in _records(store)}
    for entry in entries.values():
        if source := sources.get(entry.key.get("fingerprint", ""), source_of(entry)):
            model = models.setdefault(source, LocalModel(name=source))
            if entry not in model.entries:
                model.entries.append(entry)
    for name in models.keys() & downloads.keys():
        models[name].download_bytes = downloads[name].size
    return sorted(models.values(), key=lambda model: model.name.lower())


def remove_converted(store: ModelStore, model: LocalModel) -> int:
    """Remove what was built from the model, but for what another uses too. Gives the bytes freed."""
    others = [entry for other in local_models(store) if other.name != model.name for entry in other.entries]
    # Release 0.1.0 kept no record of which model a library was compiled for.
    backends = {entry.key.get("backend") for entry in model.entries}
    libraries = [e for e in store.entries() if source_of(e) is None and e.key.get("backend") in backends]
    freed = store.remove({entry.path for entry in (*model.entries, *libraries) if entry not in others})
    for path, record in _records(store):
        if record.model == model.name:
            with suppress(OSError):
                path.unlink()
    return freed


def source_of(entry: Entry) -> str | None:
    """The model that it was built from, unless it is code that serves any model of that shape."""
    return None if entry.key.keys() & {"compiler", "target"} else entry.key.get("model")


@functools.cache
def _release() -> str:
    return importlib.metadata.version("infermux")


def _kind_in(snapshot: Path) -> str | None:
    with suppress(ModelError):
        files = list_folder(snapshot, None)
        for model in find_models(files, None):
            if is_complete(model, files):
                kind = kind_among(model, files, snapshot.joinpath)
                return kind.name if kind else CHAT
    return None


def _write(store: ModelStore, record: _Record) -> None:
    text = json.dumps(attrs.asdict(record))
    path = store.root / _RECORDS / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
    if not path.exists() or path.read_text(encoding="utf-8", errors="replace") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _records(store: ModelStore) -> Iterator[tuple[Path, _Record]]:
    for path in sorted((store.root / _RECORDS).glob("*.json")):
        # The next load mends a damaged one.
        with suppress(OSError, ValueError, RecursionError, cattrs.BaseValidationError):
            yield path, cattrs.structure(json.loads(path.read_bytes()), _Record)
