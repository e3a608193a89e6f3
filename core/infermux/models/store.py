"""The cache of converted models. An entry is built aside, under a lock, and renamed when it is whole.

No file is ever written in place, since a running engine may have it mapped into memory.
"""

import errno
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import platformdirs

from infermux.contract.errors import ModelError
from infermux.contract.files import ModelFiles
from infermux.models.store_entry import FORMAT_VERSION, Entry, file_sizes, read_entry, remove_folder, seal

_ENTRY_NAME = re.compile(r"([0-9a-f]{24})(\.partial)?")


class ModelStore:
    def __init__(self, cache_dir: Path | None) -> None:
        self.root = (cache_dir or platformdirs.user_cache_path("infermux", appauthor=False)).absolute()
        #: The names of the entries that this object has handed out.
        self.used: set[str] = set()
        self._entries = self.root / "converted"

    def get_or_build(self, key: Mapping[str, str], build: Callable[[Path], object]) -> Path:
        name = hashlib.sha256(json.dumps([FORMAT_VERSION, sorted(key.items())]).encode()).hexdigest()[:24]
        folder = self._entries / name
        self.used.add(name)
        if _is_usable(folder):  # No lock, so that a read-only cache works.
            return folder
        try:
            self._entries.mkdir(parents=True, exist_ok=True)
            with self._lock(name):
                if not _is_usable(folder):
                    _build_entry(folder, key, build)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(error.strerror) from error
            raise ModelError(
                f"Cannot write to the cache at {self.root}: {error}. Free some space, or set cache_dir."
            ) from error
        return folder

    def entries(self) -> list[Entry]:
        return [entry for folder in self._folders() if not folder.suffix and (entry := read_entry(folder))]

    def unreadable(self) -> list[Path]:
        """The finished entries that have lost a file, or part of one."""
        return [folder for folder in self._folders() if not folder.suffix and not read_entry(folder)]

    def clear(self) -> int:
        """Remove every entry that is not being built, and nothing else. Gives the bytes freed."""
        return self.remove(self._folders())

    def remove(self, folders: Iterable[Path]) -> int:
        """Remove these entries, but for any that is being built. Gives the bytes freed."""
        freed = 0
        for folder in folders:
            try:
                with self._lock(folder.stem, blocking=False):
                    freed += sum(file_sizes(folder).values())
                    remove_folder(folder)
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
    return {"model": name_in_store(model), "fingerprint": model.fingerprint}


def name_in_store(model: ModelFiles) -> str:
    """Its hub id, or the absolute path of its folder or its GGUF file."""
    return model.name if model.revision else str(model.path if model.format == "gguf" else model.path.parent)


def _is_usable(folder: Path) -> bool:
    entry = read_entry(folder)
    return entry is not None and not entry.changed_files(thorough=False)


def _build_entry(folder: Path, key: Mapping[str, str], build: Callable[[Path], object]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):  # Damaged, or from a build that was killed.
        remove_folder(leftover)
    try:
        partial.mkdir()
        build(partial)
        seal(partial, key)
        partial.rename(folder)
    finally:
        with suppress(OSError):
            remove_folder(partial)
