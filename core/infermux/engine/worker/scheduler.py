"""Takes the worker's jobs in turns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import attrs

from infermux.engine.worker.jobs import End, Job
from infermux.engine.worker.queries import Query


@attrs.define(eq=False)
class Running:
    job: Job[Any]
    queries: Sequence[Query] = ()
    last_served: int = 0

    @property
    def unanswered(self) -> list[Query]:
        return [query for query in self.queries if query.logits is None]


class Scheduler:
    """Enough for jobs that call their runtime themselves. Every method runs on the worker."""

    def __init__(self, close_runtime: Callable[[], object]) -> None:
        self._close_runtime: Callable[[], object] | None = close_runtime
        self._running: list[Running] = []  # Oldest first.

    def add(self, job: Job[Any]) -> None:
        self._running.append(Running(job))

    def has_work(self) -> bool:
        for running in self._running:
            if running.queries or running.job.cancelled or not running.job.is_ahead:
                return True
        return False

    def advance(self) -> None:
        """Let each job take in its answers and ask again."""
        for running in list(self._running):
            if running.job.cancelled:
                self._finish(running)
            elif not running.unanswered and (running.queries or not running.job.is_ahead):
                self._resume(running)

    def close(self) -> None:
        for running in list(self._running):
            running.job.cancelled = True
            self._finish(running)
        close, self._close_runtime = self._close_runtime, None
        if close is not None:
            close()

    def _resume(self, running: Running) -> None:
        try:
            running.queries = self._ask(running)
        except StopIteration:
            self._finish(running)
        except BaseException as error:
            self._finish(running, error)

    def _ask(self, running: Running) -> Sequence[Query]:
        return next(running.job.steps)

    def _finish(self, running: Running, error: BaseException | None = None) -> None:
        self._running.remove(running)
        with suppress(Exception):  # Its clean-up cannot be allowed to end the worker.
            running.job.steps.close()
        running.job.post(End(error))
