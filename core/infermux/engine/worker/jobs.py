"""The unit of work that callers hand to an engine's worker thread."""

import queue
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import attrs

from infermux.engine.worker.queries import Query

T = TypeVar("T")
#: Yields the queries that it needs answered next. It runs on the worker, and is closed on a cancel.
Steps = Generator[Sequence[Query], None, None]

# Results that may wait for the caller before the job is paused.
_RUN_AHEAD = 4
# Windows cannot interrupt an endless wait with Ctrl-C.
_POLL_SECONDS = 0.1


@attrs.frozen
class End:
    error: BaseException | None = None


class Job(Generic[T]):
    """Steps that run on the worker, and the queue that carries their results to one caller."""

    def __init__(self, steps: Callable[["Job[T]"], Steps], wake_worker: Callable[[], None]) -> None:
        self.steps = steps(self)
        self.cancelled = False
        self.submitted_at = 0.0
        self._wake_worker = wake_worker
        self._wake_caller: Callable[[], object] | None = None
        self._results: queue.SimpleQueue[T | End] = queue.SimpleQueue()

    @property
    def is_ahead(self) -> bool:
        return self._results.qsize() >= _RUN_AHEAD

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
        self._wake_worker()

    def take(self) -> T | End:
        while True:
            with suppress(queue.Empty):
                result = self._results.get(timeout=_POLL_SECONDS)
                if self._results.qsize() >= _RUN_AHEAD - 1:
                    self._wake_worker()
                return result

    def result(self) -> T | None:
        """Wait for the one result of a job, which has none if it was cancelled."""
        result = self.take()
        if not isinstance(result, End):
            return result
        if result.error is not None:
            raise result.error
        return None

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
