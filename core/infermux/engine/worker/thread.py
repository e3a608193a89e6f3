"""The one thread of an engine that calls its runtime.

Some runtimes tie their thread pools and device queues to the calling thread, and a caller that only waits
for this one can always be interrupted.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from infermux.contract.errors import ClosedError
from infermux.engine.worker.jobs import Job
from infermux.engine.worker.scheduler import Scheduler

T = TypeVar("T")
_POLL_SECONDS = 0.1


class Worker:
    def __init__(self, open_scheduler: Callable[[], Scheduler]) -> None:
        """`open_scheduler` loads the model, on the new thread."""
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # Nothing may enter the inbox after the order to stop.
        self._accepting = self._running = True
        opened: Future[Scheduler] = Future()
        self._thread = threading.Thread(
            target=self._run, args=([open_scheduler], opened), name="infermux-worker", daemon=True
        )
        self._thread.start()
        try:
            self._scheduler = _wait(opened)
        except BaseException:
            self._stop_soon()
            raise

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has the worker's memory but not its thread."""
        return os.getpid() != self._pid

    def require_alive(self) -> None:
        if self.is_inherited:
            raise ClosedError(
                "This engine was loaded before the process forked, and its threads stayed in the parent. "
                "Start processes with multiprocessing's 'spawn' method, and load the model in each."
            )
        if not self._accepting:
            raise ClosedError("The engine is closed. Load another.")

    def submit(self, job: Job[Any]) -> None:
        self.require_alive()  # Before the lock, which a fork may have left held.
        job.submitted_at = time.perf_counter()
        with self._lock:
            self.require_alive()
            self._inbox.put(lambda: self._scheduler.add(job))

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` between two steps, and wait for its result."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            self.require_alive()
            self._inbox.put(run)
        return _wait(future)

    def wake(self) -> None:
        self._inbox.put(None)

    def post(self, action: Callable[[], object]) -> None:
        """Run clean-up between two steps, without waiting. A finalizer may call this."""
        self._inbox.put(action)

    def wait_for_step(self) -> None:
        """Until the running step has ended, and all that was posted has run."""
        if self.is_inherited or threading.current_thread() is self._thread:
            return None
        # Not an `Event`: Ctrl-C can leave its lock held, and the worker would then wait for ever.
        reached: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._inbox.put(lambda: reached.put(None))
        while self._thread.is_alive():
            with suppress(queue.Empty):
                return reached.get(timeout=_POLL_SECONDS)
        return None

    def stop(self) -> None:
        """Cancel every job, free the model, and wait for that."""
        if self.is_inherited:
            return
        self._stop_soon()
        while threading.current_thread() is not self._thread and self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)

    def _stop_soon(self) -> None:
        with self._lock:
            self._accepting = False
            self._inbox.put(lambda: setattr(self, "_running", False))

    def _run(self, opener: list[Callable[[], Scheduler]], opened: Future[Scheduler]) -> None:
        try:
            scheduler = opener.pop()()  # Popped, or this frame would keep the engine alive.
        except BaseException as error:
            opened.set_exception(error)
            return
        opened.set_result(scheduler)
        while self._running:
            if self._inbox.empty() and scheduler.has_work():
                scheduler.advance()
            elif action := self._inbox.get():
                with suppress(Exception):  # Nobody waits for the result of a clean-up.
                    action()
                del action
        scheduler.close()


def _wait(future: Future[T]) -> T:
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    while not done.wait(_POLL_SECONDS):
        pass
    return future.result()
