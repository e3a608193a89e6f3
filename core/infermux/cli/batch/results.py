"""A batch's output, which is also its only record of what is done. It may be killed at any moment."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from infermux.cli.batch.jobs import ID_PREFIX
from infermux.contract.errors import InputError, reraised_as
from infermux.contract.files import require_output_file

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()


class Results:
    def __init__(self, path: Path, ids: Sequence[str]) -> None:
        self._path = path
        self._ids = ids
        #: Each result's first byte, in the file's order.
        self._starts: dict[str, int] = {}
        self.failed: set[str] = set()
        path.touch()
        if not self._read():
            self._rewrite()

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, id: str) -> bool:
        return id in self._starts

    def add(self, result: dict[str, Any]) -> None:
        line = json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace")
        # Some readers of lines would cut at these.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
        with reraised_as(InputError, f"Cannot write {self._path}"), self._path.open("ab") as file:
            start = file.tell()
            file.write(line + b"\n")
        self._starts[result["id"]] = start
        if result["error"]:
            self.failed.add(result["id"])

    def put_in_order(self) -> None:
        """Lines that were tried again have their results at the end."""
        if list(self._starts) != [id for id in self._ids if id in self]:
            self._rewrite()

    def _read(self) -> bool:
        """Whether all of the file stays. Failures go, to be tried again, and so does a line cut short."""
        wanted, end, stays = set(self._ids), 0, True
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                start, end, id = end, end + len(line), None
                is_cut = not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
                with suppress(ValueError, TypeError, KeyError, RecursionError):
                    result = json.loads(line)
                    id = "" if result["error"] and line.startswith(_OPENING) else str(result["id"])
                if is_cut or id == "" or not line.strip() or id in self._starts:
                    stays = False
                elif id is not None and id in wanted:
                    self._starts[id] = start
                else:
                    raise InputError(
                        f"Line {number} of {self._path} is no result of this input with this model and "
                        "these settings. Name another output, or remove that file to start again."
                    )
        return stays

    def _rewrite(self) -> None:
        aside, starts = self._path.with_name(f".{self._path.name}.partial"), {}
        with self._path.open("rb") as old, aside.open("wb") as new:
            shutil.copymode(self._path, aside)
            for id in filter(self._starts.__contains__, self._ids):
                old.seek(self._starts[id])
                starts[id] = new.tell()
                new.write(old.readline())
            new.flush()
            os.fsync(new.fileno())
        aside.replace(self._path)
        self._starts = starts


@contextmanager
def open_results(path: Path, ids: Sequence[str]) -> Iterator[Results]:
    import filelock  # It is slow to import.

    require_output_file(path)
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: a batch needs an ordinary file, from which it can resume.")
    path = path.resolve()
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    with reraised_as(InputError, f"Cannot write {path}"):
        try:
            lock.acquire()
        except TimeoutError:
            raise InputError(f"Another batch is writing {path}. Wait for it, or stop it.") from None
    try:
        with reraised_as(InputError, f"Cannot write {path}"):
            results = Results(path, ids)
        yield results
        with reraised_as(InputError, f"Cannot write {path}"):
            results.put_in_order()
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
