"""Drives jobs: decides whose tokens go into each `forward`, within the limits of decoder and memory."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs

from infermux.contract.errors import CacheFullError
from infermux.contract.results import Feature
from infermux.engine.caches import Caches, Query, Slot
from infermux.engine.jobs import End, Job


@attrs.define(eq=False)
class _Running:
    job: Job[Any]
    queries: Sequence[Query] = ()
    last_served: int = 0

    @property
    def unanswered(self) -> list[Query]:
        return [query for query in self.queries if query.logits is None]


class Scheduler:
    """Every method runs on the worker. When memory is short, older jobs win, so one always progresses."""

    def __init__(self, caches: Caches, step_tokens: int) -> None:
        self.caches = caches
        self.step_tokens = step_tokens
        self._max_sequences = caches.info.max_sequences if Feature.BATCH in caches.info.features else 1
        self._running: list[_Running] = []  # Oldest first.
        self._clock = itertools.count(1)
        self._crowded = False  # The decoder's own pool is full: only the oldest query runs.

    def add(self, job: Job[Any]) -> None:
        self._running.append(_Running(job))

    def has_work(self) -> bool:
        return any(r.job.cancelled or r.queries or not r.job.is_ahead for r in self._running)

    def advance(self) -> None:
        """Let each job take in its answers and ask again; then run one `forward`."""
        for running in list(self._running):
            if running.job.cancelled:
                self._finish(running)
            elif not running.unanswered and (running.queries or not running.job.is_ahead):
                self._resume(running)
        if work := self._pick():
            self._forward(work)

    def close(self) -> None:
        for running in list(self._running):
            running.job.cancelled = True
            self._finish(running)
        self.caches.close()

    def _resume(self, running: _Running) -> None:
        try:
            running.queries = next(running.job.steps)
        except StopIteration:
            self._finish(running)
        except BaseException as error:
            self._finish(running, error)

    def _finish(self, running: _Running, error: BaseException | None = None) -> None:
        self._running.remove(running)
        self._crowded = False
        with suppress(Exception):  # Its clean-up cannot be allowed to end the worker.
            running.job.steps.close()
        running.job.post(End(error))

    def _pick(self) -> list[tuple[_Running, Query, int]]:
        by_age = [(r, query) for r in self._running if not r.job.cancelled for query in r.unanswered]
        turns = sorted(range(len(by_age)), key=lambda rank: by_age[rank][0].last_served)
        work: list[tuple[_Running, Query, int]] = []
        picked: set[Slot] = set()
        room, reserved = self.step_tokens, 0
        for rank in [0] if self._crowded and by_age else turns:
            running, query = by_age[rank]
            if len(work) == self._max_sequences or not room:
                break
            try:
                self.caches.align(query)
                missing = len(query.ids) - len(query.slot.ids)
                # The wanted rows must all be in the last step.
                count = missing if missing <= room else min(room, missing - query.rows)
                if self.caches.info.prefill_from_zero and query.slot.ids:
                    count = min(count, 1)
                protected = picked.union(older.slot for _, older in by_age[: rank + 1])
                if count > 0 and self.caches.make_room(reserved + missing, protected):
                    work.append((running, query, count))
                    picked.add(query.slot)
                    room, reserved = room - count, reserved + count
            except BaseException as error:
                self._finish(running, error)
                return []
        return work

    def _forward(self, work: Sequence[tuple[_Running, Query, int]]) -> None:
        served = list(dict.fromkeys(running for running, _, _ in work))
        try:
            try:
                self.caches.advance([(query, count) for _, query, count in work])
            except CacheFullError:
                if not self._relieve_pool():
                    raise
                return
        except BaseException as error:
            for running in served:
                self._finish(running, error)
            return
        for running in served:
            running.last_served = next(self._clock)

    def _relieve_pool(self) -> bool:
        """Evict an idle cache, or else make all but the oldest query wait and evict theirs."""
        waiting = [query.slot for running in self._running for query in running.unanswered]
        if self.caches.evict_one(waiting[:1] if self._crowded else waiting):
            return True
        was_crowded, self._crowded = self._crowded, True
        return not was_crowded
