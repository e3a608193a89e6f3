"""The server's log: a line for each request and for each model that comes or goes, and failures."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger("infermux.server")
_MOST_PENDING_LINES = 10_000


class _StandardError(logging.Handler):
    """Writes on a thread of its own, so that a pipe which nobody reads loses lines and stalls no reply."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_PENDING_LINES)
        self._writer = threading.Thread(target=self._write, name="infermux-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._put(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def finish(self) -> None:
        self._put(b"")
        self._writer.join(timeout=1)

    def _put(self, line: bytes) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):  # Past `sys.stderr`, whose lock a stalled write would keep at exit.
                os.write(sys.stderr.fileno(), line)


@contextmanager
def logging_to_standard_error(*, quiet: bool) -> Iterator[None]:
    handler = _StandardError()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.finish()
