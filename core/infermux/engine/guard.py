"""Lets one call at a time use a session."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from infermux.contract.errors import ClosedError, SessionBusyError
from infermux.engine.delivery import Delivery
from infermux.engine.worker.jobs import Job
from infermux.engine.worker.thread import Worker

# How long a new call waits for another thread to notice that its own was cancelled.
_CANCEL_GRACE_SECONDS = 2.0


class Guard:
    """A stream holds the session between its chunks too, until its own thread turns to something else."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._changed = threading.Condition()
        self._busy = self._closed = self._cancelled = False
        self._job: Job[Any] | None = None
        self._parked_in: threading.Thread | None = None
        #: The generation that holds the session.
        self.delivery: Delivery | None = None

    def acquire(self) -> None:
        self._worker.require_alive()
        if self._busy and self._cancelled:
            self._worker.wait_for_step()
            with self._changed:
                self._changed.wait_for(lambda: not self._busy or self._parked_in, _CANCEL_GRACE_SECONDS)
        self._end_parked(lambda t: self._cancelled or t is threading.current_thread() or not t.is_alive())
        with self._changed:
            if self._closed:
                raise ClosedError("The session is closed. Create another.")
            if self._busy:
                raise SessionBusyError(
                    "Another call is using this session. Wait for it, cancel it, or give each thread its "
                    "own session with clone()."
                )
            self._busy, self._cancelled = True, False

    def release(self) -> None:
        with self._changed:
            self._busy, self._job, self.delivery, self._parked_in = False, None, None, None
            self._changed.notify_all()

    @contextmanager
    def held(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def watch(self, job: Job[Any]) -> None:
        """Make `job` what `cancel` ends."""
        with self._changed:
            self._job = job
            if self._cancelled:
                job.cancel()

    def park(self, delivery: Delivery) -> None:
        """The stream's caller has control, and may never come back."""
        with self._changed:
            if self.delivery is delivery:
                self._parked_in = threading.current_thread()
                self._changed.notify_all()

    @contextmanager
    def resumed(self, delivery: Delivery) -> Iterator[None]:
        if self._worker.is_inherited:
            self._worker.require_alive()
        with self._changed:
            if self.delivery is not delivery:
                raise ClosedError("This stream was ended by a later call on its session.")
            if self._parked_in is None:
                raise SessionBusyError("Another thread or task is reading this stream.")
            self._parked_in = None
        try:
            yield
        finally:
            self.park(delivery)

    def abandon(self, delivery: Delivery) -> None:
        if not self._worker.is_inherited:
            delivery.job.cancel()
            self._end_parked(lambda _: self.delivery is delivery)

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = self._busy
            if self._job is not None:
                self._job.cancel()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.cancel()

    def _end_parked(self, may_end: Callable[[threading.Thread], bool]) -> None:
        with self._changed:
            delivery = self.delivery
            if delivery is None or self._parked_in is None or not may_end(self._parked_in):
                return
            self._parked_in = None
        delivery.end()  # Outside the lock: it calls the user's streamer.
