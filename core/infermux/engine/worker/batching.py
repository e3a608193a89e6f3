"""Answers the jobs' queries. Each round it plans by `rules`, and then acts on the caches and the decoder."""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from infermux.contract.errors import CacheFullError, InferenceError
from infermux.engine.worker import rules, snapshots
from infermux.engine.worker.alignment import align
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.forward import forward, forward_last_token
from infermux.engine.worker.jobs import RUN_AHEAD
from infermux.engine.worker.pictures import Pictures
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Query, Slot
from infermux.engine.worker.scheduler import Running, Scheduler


class BatchingScheduler(Scheduler):
    def __init__(
        self,
        caches: Caches,
        prefixes: PrefixCache,
        pictures: Pictures | None,
        step_tokens: int,
        close_runtime: Callable[[], object],
    ) -> None:
        super().__init__(close_runtime)
        self._caches = caches
        self._prefixes = prefixes
        self._pictures = pictures
        self._step_tokens = step_tokens
        self._clock = itertools.count(1)
        # How many sequences the decoder's own pool holds, once that has been full.
        self._pool_holds: int | None = None
        # The length up to which the last round's plan holds, if it had only one sequence.
        self._lease = 0
        self._must_plan = False

    def has_work(self) -> bool:
        return self._must_plan or super().has_work()

    def advance(self) -> None:
        if self._lease and len(self.running) == 1 and not self.running[0].job.cancelled:
            if self._go_on_alone(self.running[0]):
                return
        else:
            super().advance()
        self._lease, self._must_plan = 0, False
        admitted = self._admit()
        if asking := {query: running for query, running in admitted.items() if query.logits is None}:
            self._must_plan = True
            self._serve(admitted, asking)

    def may_resume(self, running: Running) -> bool:
        if not running.queries:
            return super().may_resume(running)
        # Candidates that wait for room do not hold up the others.
        admitted = [query for query in running.queries if query.slot in self._caches.admitted]
        return bool(admitted) and all(query.logits is not None for query in admitted)

    def finish(self, running: Running, error: BaseException | None = None) -> None:
        if self._pool_holds is not None:
            self._pool_holds += 1  # The sequences to come may be shorter.
        if error:
            self._drop_caches(running)
        self._lease = 0
        super().finish(running, error)

    def _go_on_alone(self, running: Running) -> bool:
        """Compute a lone reply's next token, if the last plan holds for that.

        A step leaves the CPU's caches cold, so each line that runs between two steps is slow.
        """
        self.resume(running)
        if len(running.queries) != 1 or running.job.cancelled:
            return False
        (query,) = running.queries
        if query.slot.source is not query.ids or not len(query.slot.ids) + 1 == len(query.ids) <= self._lease:
            return False
        try:
            forward_last_token(query, self._caches)
        except CacheFullError:
            return False
        except BaseException as error:
            self.finish(running, error)
        return True

    def _admit(self) -> dict[Query, Running]:
        """Decide which sequences run and which wait."""
        while True:
            owners = {query: running for running in self.running for query in running.claims}
            by_age = list(owners)
            count = rules.count_admitted(by_age, self._caches.memory, self._pool_holds)
            if not self._park_readers(is_crowded=count < len(by_age)):
                break
        if not by_age:
            self._pool_holds = None
        self._caches.admitted = {query.slot for query in by_age[:count]}
        self._caches.waiting = [query.slot for query in by_age[count:]]
        if self._pictures:
            self._pictures.forget_all_but(self._caches.admitted)
        return {query: owners[query] for query in by_age[:count]}

    def _park_readers(self, *, is_crowded: bool) -> bool:
        """Send replies that nobody reads to the back, without their claims. Says whether there were any."""
        for running in self.running:
            running.job.run_ahead = rules.run_ahead(running.claims) if is_crowded else RUN_AHEAD
        unread = [running for running in self.running if is_crowded and running.claims and running.is_paused]
        for running in unread:
            running.claims = ()
            self.running.remove(running)
            self.running.append(running)
        return bool(unread)

    def _serve(self, admitted: dict[Query, Running], asking: dict[Query, Running]) -> None:
        """One step for those of the admitted queries that have no answer yet."""
        caches = self._caches
        at_fault: Sequence[Query] = ()
        try:
            for query in asking:
                at_fault = [query]
                align(query, caches, self._prefixes)
            active = [query for query, running in admitted.items() if not running.is_paused]
            in_turn = sorted(active, key=lambda query: admitted[query].last_served)
            if suspect := next((running for running in asking.values() if running.is_suspect), None):
                in_turn = [query for query in in_turn if admitted[query] is suspect]
            shares = []
            for share in rules.share_step(in_turn, caches.info, self._step_tokens):
                at_fault = [share.query]
                asking[share.query].last_served = next(self._clock)
                if self._prepare(share):
                    shares.append(share)
            at_fault = [share.query for share in shares]
            caches.make_room(rules.bytes_added(shares, caches.memory))
            seconds = self._forward(shares)
        except BaseException as error:
            self._fail({asking[query] for query in at_fault}, error)
            return
        if suspect and any(share.query.logits is not None for share in shares):
            suspect.is_suspect = False
        for query in {asking[share.query]: share.query for share in shares}.values():
            query.runtime_seconds += seconds  # Once a job, however many of its candidates took part.
        if len(self.running) == len(shares) == len(self.running[0].claims) == 1:
            query = shares[0].query
            self._lease = 0 if query.logits is None else self._longest_unplanned(query.slot)

    def _fail(self, involved: Collection[Running], error: BaseException) -> None:
        """Where several shared the step, each tries again alone, so that only the one at fault fails."""
        for running in involved:
            if len(involved) == 1:
                self.finish(running, error)
            else:
                running.is_suspect = True
                self._drop_caches(running)

    def _drop_caches(self, running: Running) -> None:
        """They may hold the cause of an error, such as NaN."""
        for query in running.queries:
            with suppress(InferenceError):  # The first error is the one to report.
                self._caches.release(query.slot)

    def _prepare(self, share: rules.Share) -> bool:
        """Whether the share can go into this step. A picture may take several rounds."""
        if self._pictures and not self._pictures.prepare(share.query, share.count):
            return False
        memory = self._caches.memory
        if memory.snapshot_bytes and snapshots.is_due(share.query, share.count, memory):
            self._caches.take_snapshot(share.query.slot)
        return True

    def _forward(self, shares: Sequence[rules.Share]) -> float:
        """If the decoder's pool is full, it computes nothing, and leaves more room for the next round."""
        caches = self._caches
        try:
            return forward(shares, caches, self._pictures) if shares else 0.0
        except CacheFullError:
            if not (caches.evict_idle() or caches.evict_waiting()):
                if len(caches.admitted) == 1:
                    raise
                self._pool_holds = len(caches.admitted) - 1
            return 0.0

    def _longest_unplanned(self, slot: Slot) -> int:
        """How long a lone sequence can grow before it needs an eviction, another cache or a snapshot."""
        caches, held = self._caches, len(slot.ids)
        longest = min(held + caches.memory.tokens_in(caches.free_bytes()), caches.longest_in_context(held))
        return min(longest, snapshots.next_due(slot)) if caches.memory.is_recurrent else longest
