"""Takes the worker's jobs in turns."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import attrs

from infermux.engine.worker.jobs import End, Job
from infermux.engine.worker.queries import Query


@attrs.define(eq=False)
class Running:
    job: Job[Any]
    #: What it asked for last: queries, or else some work of another thread, or else nothing.
    queries: Sequence[Query] = ()
    awaited: Future[Any] | None = None
    #: The latest queries that it had. They stand for the memory that it needs.
    claims: Sequence[Query] = ()
    last_served: int = 0
    #: It was in a step that failed, and takes its steps alone until it has been answered.
    is_suspect: bool = False

    @property
    def is_paused(self) -> bool:
        """Whether it waits for its reader."""
        return not self.queries and self.awaited is None and self.job.is_ahead


class Scheduler:
    """Enough for jobs that call their runtime themselves. Every method runs on the worker."""

    def __init__(self, close_runtime: Callable[[], object]) -> None:
        self._close_runtime: Callable[[], object] | None = close_runtime
        self.running: list[Running] = []  # Oldest first.

    def add(self, job: Job[Any]) -> None:
        self.running.append(Running(job))

    def has_work(self) -> bool:
        return any(running.job.cancelled or self.may_resume(running) for running in self.running)

    def advance(self) -> None:
        """Let each job take in its answers and ask again."""
        for running in list(self.running):
            if running.job.cancelled:
                self.finish(running)
            elif self.may_resume(running):
                self.resume(running)

    def close(self) -> None:
        for running in list(self.running):
            running.job.cancelled = True
            self.finish(running)
        close, self._close_runtime = self._close_runtime, None
        if close is not None:
            close()

    def may_resume(self, running: Running) -> bool:
        return not running.job.is_ahead if running.awaited is None else running.awaited.done()

    def resume(self, running: Running) -> None:
        try:
            asked = next(running.job.routine)
        except StopIteration:
            return self.finish(running)
        except BaseException as error:
            return self.finish(running, error)
        if isinstance(asked, Future):
            running.queries, running.awaited = (), asked
            asked.add_done_callback(lambda _: running.job.wake_worker())
        else:
            running.queries, running.awaited, running.claims = asked, None, asked or running.claims
        return None

    def finish(self, running: Running, error: BaseException | None = None) -> None:
        self.running.remove(running)
        running.queries = running.claims = ()
        with suppress(Exception):  # Its clean-up cannot be allowed to end the worker.
            running.job.routine.close()
        running.job.post(End(error))
