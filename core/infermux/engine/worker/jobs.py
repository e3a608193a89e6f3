"""The unit of work that callers hand to an engine's worker thread."""

import queue
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import attrs

from infermux.engine.worker.queries import Query

T = TypeVar("T")
#: What a routine needs before it can go on: answers to queries, or some work of another thread.
Wanted = Sequence[Query] | Future[Any]
#: A job's code. It runs on the worker, must never block, and is closed on a cancel.
Routine = Generator[Wanted, None, None]

#: Results that may wait for the caller before the job is paused.
RUN_AHEAD = 4
# Windows cannot interrupt an endless wait with Ctrl-C.
_POLL_SECONDS = 0.1


@attrs.frozen
class End:
    error: BaseException | None = None


class Job(Generic[T]):
    """A routine that runs on the worker, and the queue that carries its results to one caller."""

    def __init__(self, routine: Callable[["Job[T]"], Routine], wake_worker: Callable[[], None]) -> None:
        self.routine = routine(self)
        self.cancelled = False
        self.submitted_at = 0.0
        self.run_ahead = RUN_AHEAD
        self.wake_worker = wake_worker
        self._wake_caller: Callable[[], object] | None = None
        self._results: queue.SimpleQueue[T | End] = queue.SimpleQueue()

    @property
    def is_ahead(self) -> bool:
        return self._results.qsize() >= self.run_ahead

    @property
    def has_result(self) -> bool:
        return not self._results.empty()

    def post(self, result: T | End) -> None:
        self._results.put(result)
        if wake := self._wake_caller:
            with suppress(RuntimeError):  # The caller's event loop has closed.
                wake()

    def cancel(self) -> None:
        self.cancelled = True
        self.wake_worker()

    def take(self) -> T | End:
        while True:
            with suppress(queue.Empty):
                result = self._results.get(timeout=_POLL_SECONDS)
                if self._results.qsize() >= RUN_AHEAD - 1:
                    self.wake_worker()
                return result

    def result(self) -> T | None:
        """Wait for the one result of a job, which has none if it was cancelled."""
        result = self.take()
        if not isinstance(result, End):
            return result
        if result.error is not None:
            raise result.error
        return None

    def as_future(self) -> Future[T | None]:
        """`result`, for another worker's routine to wait for. Call it before the job is submitted."""
        future: Future[T | None] = Future()

        def complete() -> None:
            self._wake_caller = None
            try:
                future.set_result(self.result())
            except BaseException as error:
                future.set_exception(error)

        self._wake_caller = complete
        return future

    async def wait(self) -> None:
        """Until `take` will not block."""
        import asyncio  # It is slow to import.

        posted, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake_caller = lambda: loop.call_soon_threadsafe(posted.set)
        try:
            while not self.has_result:
                await posted.wait()
                posted.clear()
        finally:
            self._wake_caller = None
