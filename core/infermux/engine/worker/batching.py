"""Answers the jobs' queries: decides whose tokens go into each `forward`, within the limits."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

from infermux.contract.errors import CacheFullError, InferenceError
from infermux.contract.results import Feature
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Query, Slot
from infermux.engine.worker.scheduler import Running, Scheduler

# The most tokens of one prompt in a step while replies are running, which wait for that step.
_SHARED_PREFILL = 64


class BatchingScheduler(Scheduler):
    """When memory is short, older jobs win, so that one always makes progress."""

    def __init__(
        self, caches: Caches, prefixes: PrefixCache, step_tokens: int, close_runtime: Callable[[], object]
    ) -> None:
        super().__init__(close_runtime)
        self._prefixes = prefixes
        self._caches = caches
        self._step_tokens = step_tokens
        self._max_sequences = caches.info.max_sequences if Feature.BATCH in caches.info.features else 1
        self._clock = itertools.count(1)
        self._crowded = False  # The decoder's own pool is full: only the oldest query runs.

    def advance(self) -> None:
        if len(self._running) == 1 and self._decode_alone(self._running[0]):
            return
        super().advance()
        if work := self._pick():
            self._forward(work)

    def _ask(self, running: Running) -> Sequence[Query]:
        queries = super()._ask(running)
        self._lend_to(queries)
        return queries

    def _finish(self, running: Running, error: BaseException | None = None) -> None:
        self._crowded = False
        for query in running.queries if error else ():
            with suppress(InferenceError):  # The first error is the one to report.
                self._caches.release(query.slot)  # It may hold the cause, such as NaN.
        super()._finish(running, error)

    def _decode_alone(self, running: Running) -> bool:
        """Go on with a lone reply, if that is what `running` is. There is nothing to choose then.

        A step leaves the CPU's caches cold, so each line that runs between two steps is slow.
        """
        job = running.job
        if job.cancelled or len(running.queries) != 1 or running.queries[0].logits is None:
            return False
        try:
            running.queries = queries = next(job.steps)
            if len(queries) != 1 or job.cancelled or not self._caches.decode(queries[0]):
                self._lend_to(queries)
        except StopIteration:
            self._finish(running)
        except BaseException as error:
            self._finish(running, error)
        return True

    def _lend_to(self, queries: Sequence[Query]) -> None:
        for query in queries:
            if query.is_prompt:
                self._prefixes.lend(query, [query.slot for other in self._running for query in other.queries])

    def _pick(self) -> list[tuple[Running, Query, int]]:
        by_age = [(r, query) for r in self._running if not r.job.cancelled for query in r.unanswered]
        turns = sorted(range(len(by_age)), key=lambda rank: by_age[rank][0].last_served)
        work: list[tuple[Running, Query, int]] = []
        picked: set[Slot] = set()
        room, reserved = self._step_tokens, 0
        is_replying = any(not query.is_prompt for running in self._running for query in running.queries)
        most_of_a_prompt = (
            _SHARED_PREFILL if is_replying and not self._caches.info.prefill_from_zero else room
        )
        for rank in [0] if self._crowded and by_age else turns:
            running, query = by_age[rank]
            if len(work) == self._max_sequences or not room:
                break
            try:
                self._caches.align(query)
                missing = len(query.ids) - len(query.slot.ids)
                # The wanted rows must all be in the last step.
                count = missing if missing <= room else min(room, missing - query.rows)
                if query.is_prompt:
                    count = min(count, most_of_a_prompt)
                if self._caches.info.prefill_from_zero and query.slot.ids:
                    count = min(count, 1)
                protected = picked.union(older.slot for _, older in by_age[: rank + 1])
                if count > 0 and self._caches.make_room(reserved + missing, protected):
                    work.append((running, query, count))
                    picked.add(query.slot)
                    room, reserved = room - count, reserved + count
            except BaseException as error:
                self._finish(running, error)
                return []
        return work

    def _forward(self, work: Sequence[tuple[Running, Query, int]]) -> None:
        served = {running: query for running, query, _ in work}
        try:
            try:
                seconds = self._caches.advance([(query, count) for _, query, count in work])
            except CacheFullError:
                if not self._relieve_pool():
                    raise
                return
        except BaseException as error:
            for running in served:
                self._finish(running, error)
            return
        for running, query in served.items():
            query.runtime_seconds += seconds  # Once a job, however many of its candidates took part.
            running.last_served = next(self._clock)

    def _relieve_pool(self) -> bool:
        """Evict an idle cache, or else make all but the oldest query wait and evict theirs."""
        waiting = [query.slot for running in self._running for query in running.unanswered]
        if self._caches.evict_one(waiting[:1] if self._crowded else waiting):
            return True
        was_crowded, self._crowded = self._crowded, True
        return not was_crowded
