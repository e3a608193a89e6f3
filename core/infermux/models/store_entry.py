"""One entry of the cache: a folder, with a manifest of its key and of each file's size and digest."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import attrs

MANIFEST = "infermux-entry.json"
FORMAT_VERSION = 1
#: Files up to this size are read at every load. Larger ones would slow the start.
SMALL_FILE_BYTES = 32 << 20
_CODE_SUFFIXES = (".so", ".dylib", ".dll")


@attrs.frozen(kw_only=True)
class Entry:
    path: Path
    key: Mapping[str, str]
    sizes: Mapping[str, int]
    #: SHA-256 by file. Empty in entries that release 0.1.0 wrote.
    digests: Mapping[str, str]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def changed_files(self, *, thorough: bool) -> list[str]:
        """Those that differ from what was written. Unless `thorough`, only small ones and code are read."""
        names = (
            name
            for name, size in self.sizes.items()
            if name in self.digests
            and (thorough or size <= SMALL_FILE_BYTES or name.endswith(_CODE_SUFFIXES))
        )
        return [name for name in names if _digest(self.path / name) != self.digests[name]]


def read_entry(folder: Path) -> Entry | None:
    """The entry, if every file has the size that was written."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == FORMAT_VERSION and manifest["files"].items() <= file_sizes(folder).items():
            key = {name: str(value) for name, value in manifest["key"].items()}
            return Entry(
                path=folder, key=key, sizes=manifest["files"], digests={**manifest.get("sha256", {})}
            )
    return None


def seal(folder: Path, key: Mapping[str, str]) -> None:
    """Write the manifest, and see that every file has reached the disk."""
    sizes = file_sizes(folder)
    for name in sizes:
        _make_writable(folder / name)
    digests = {name: _digest(folder / name) for name in sizes}
    manifest = {"version": FORMAT_VERSION, "key": dict(key), "files": sizes, "sha256": digests}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    for name in (*sizes, MANIFEST):
        with (folder / name).open("rb+") as file:  # Windows syncs only what is open for writing.
            os.fsync(file.fileno())


def remove_folder(folder: Path) -> None:
    for name in file_sizes(folder):
        with suppress(OSError):
            _make_writable(folder / name)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _make_writable(path: Path) -> None:
    """OpenVINO leaves compiled models read-only. Those cannot be synced, nor on Windows removed."""
    if not (mode := path.lstat().st_mode) & stat.S_IWUSR:
        path.chmod(mode | stat.S_IWUSR)


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
