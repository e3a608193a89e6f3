"""The cache of converted models. An entry is built aside, under a lock, and renamed when it is whole."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import attrs
import platformdirs

from infermux.contract.errors import ModelError
from infermux.contract.files import ModelFiles

MANIFEST = "infermux-entry.json"
_FORMAT_VERSION = 1
_ENTRY_NAME = re.compile(r"([0-9a-f]{24})(\.partial)?")


@attrs.frozen(kw_only=True)
class Entry:
    path: Path
    key: Mapping[str, str]
    size: int


class ModelStore:
    def __init__(self, cache_dir: Path | None) -> None:
        self.root = (cache_dir or platformdirs.user_cache_path("infermux", appauthor=False)).absolute()
        self._entries = self.root / "converted"

    def get_or_build(self, key: Mapping[str, str], build: Callable[[Path], object]) -> Path:
        name = hashlib.sha256(json.dumps([_FORMAT_VERSION, sorted(key.items())]).encode()).hexdigest()[:24]
        folder = self._entries / name
        if _read_entry(folder):  # No lock, so that a read-only cache works.
            return folder
        try:
            self._entries.mkdir(parents=True, exist_ok=True)
            with self._lock(name):
                if not _read_entry(folder):
                    _build_entry(folder, key, build)
        except OSError as error:
            raise ModelError(
                f"Cannot write to the cache at {self.root}: {error}. Free some space, or set cache_dir."
            ) from error
        return folder

    def entries(self) -> list[Entry]:
        return [entry for folder in self._folders() if not folder.suffix and (entry := _read_entry(folder))]

    def clear(self) -> int:
        """Remove every entry that is not being built, and nothing else. Gives the bytes freed."""
        freed = 0
        for folder in self._folders():
            try:
                with self._lock(folder.stem, blocking=False):
                    freed += sum(_sizes(folder).values())
                    shutil.rmtree(folder)
            except TimeoutError:
                continue
            except OSError as error:
                raise ModelError(f"Cannot remove {folder}: {error}") from error
        return freed

    def _folders(self) -> list[Path]:
        return sorted(path for path in self._entries.glob("*") if _ENTRY_NAME.fullmatch(path.name))

    def _lock(self, name: str, *, blocking: bool = True) -> AbstractContextManager[object]:
        import filelock  # It is slow to import, and a model that is already converted needs no lock.

        return filelock.FileLock(self._entries / f"{name}.lock", blocking=blocking)


def key_of(model: ModelFiles) -> dict[str, str]:
    """What an entry that is built from `model` has in its key."""
    return {
        "model": model.name if model.revision else str(model.path.parent),
        "fingerprint": model.fingerprint,
    }


def _build_entry(folder: Path, key: Mapping[str, str], build: Callable[[Path], object]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):  # Damaged, or from a build that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir()
        build(partial)
        manifest = {"version": _FORMAT_VERSION, "key": dict(key), "files": _sizes(partial)}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        for name in _sizes(partial):
            with (partial / name).open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _read_entry(folder: Path) -> Entry | None:
    """The entry, if every file has the size that was written."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == _FORMAT_VERSION and manifest["files"].items() <= _sizes(folder).items():
            return Entry(path=folder, key=manifest["key"], size=sum(manifest["files"].values()))
    return None


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
