"""Lets one call at a time use a session, and frees the session however that call ends.

Ctrl-C can strike at the start of any function, those that clean up included. So a call names itself by a
ticket before it takes the session, and giving up a ticket may be tried again. Only locks written in C are
used, since the others can be left held.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from infermux.contract.errors import ClosedError, SessionBusyError
from infermux.engine.delivery import Delivery
from infermux.engine.worker.jobs import Job
from infermux.engine.worker.thread import Worker

T = TypeVar("T")
# How long a new call waits for another thread to notice that its own was cancelled.
_CANCEL_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.001


class Guard:
    """A stream holds the session between its chunks too, until its own thread turns to something else."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lock = threading.RLock()
        self._ticket: object | None = None
        self._closed = self._cancelled = False
        self._job: Job[Any] | None = None
        self._parked_in: threading.Thread | None = None
        #: The generation that holds the session.
        self.delivery: Delivery | None = None

    def hold(self, work: Callable[[], T], *, until_delivered: bool = False) -> T:
        """Take the session for `work`. With `until_delivered`, the delivery that it begins then keeps it."""
        ticket = object()
        try:
            try:
                self._acquire(ticket)
                return work()
            finally:
                if not until_delivered:
                    self.give_up(ticket)
        except BaseException:
            self.give_up(ticket)
            raise

    def give_up(self, ticket: object) -> None:
        """End the call, if it still holds the session."""
        if self._ticket is ticket:
            self._end(lambda: self._ticket is ticket)

    def finish(self, delivery: Delivery, commit: Callable[[], object]) -> None:
        """Record a generation and free the session, unless that has been done."""
        with self._lock:
            if self.delivery is delivery:
                try:
                    commit()
                except Exception:
                    self._release()
                    raise
                self._release()

    def watch(self, job: Job[Any]) -> None:
        """Make `job` what `cancel` ends."""
        with self._lock:
            self._job = job
            if self._cancelled:
                job.cancel()

    def park(self, delivery: Delivery) -> None:
        """The stream's caller has control, and may never come back."""
        with self._lock:
            if self.delivery is delivery:
                self._parked_in = threading.current_thread()

    def resume(self, delivery: Delivery, ticket: object) -> None:
        """The stream's caller is back for a chunk."""
        if self._worker.is_inherited:
            self._worker.require_alive()
        with self._lock:
            if self.delivery is not delivery:
                raise ClosedError("This stream was ended by a later call on its session.")
            if self._parked_in is None:
                raise SessionBusyError("Another thread or task is reading this stream.")
            self._ticket, self._parked_in = ticket, None

    def abandon(self, delivery: Delivery) -> None:
        if not self._worker.is_inherited:
            delivery.job.cancel()
            self._end(lambda: self.delivery is delivery and self._parked_in is not None)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = self._ticket is not None
            if self._job is not None:
                self._job.cancel()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.cancel()

    def _acquire(self, ticket: object) -> None:
        self._worker.require_alive()
        if self._ticket is not None and self._cancelled:
            self._worker.wait_for_step()
            deadline = time.monotonic() + _CANCEL_GRACE_SECONDS
            while self._ticket is not None and not self._parked_in and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        self._end(self._is_left)
        with self._lock:
            if self._closed:
                raise ClosedError("The session is closed. Create another.")
            if self._ticket is not None:
                raise SessionBusyError(
                    "Another call is using this session. Wait for it, cancel it, or give each thread its "
                    "own session with clone()."
                )
            self._ticket, self._cancelled = ticket, False

    def _is_left(self) -> bool:
        """Whether a stream holds the session that nobody will read again."""
        thread = self._parked_in
        return thread is not None and (
            self._cancelled or thread is threading.current_thread() or not thread.is_alive()
        )

    def _end(self, should_end: Callable[[], bool]) -> None:
        with self._lock:
            if not should_end():
                return None
            if (delivery := self.delivery) is None:
                return self._release()
            delivery.on_end(delivery)
        return delivery.end()  # Outside the lock: it calls the user's streamer.

    def _release(self) -> None:
        if self._job is not None:
            self._job.cancel()
        self._ticket = self._job = self.delivery = self._parked_in = None
