"""Feeds one candidate's tokens, and its drafts, to the decoder, and hands back the logits."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

import attrs

from infermux.contract.protocols import Floats
from infermux.engine.generation.drafts import Drafter
from infermux.engine.generation.loop import Report
from infermux.engine.generation.pace import Pace
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.jobs import Wanted
from infermux.engine.worker.queries import Query, Slot
from infermux.sampling.sampler import Sampler

# Where a miss rewinds the cache further than the draft, the next step replays that stretch too. From this
# many tokens on, a step without drafts settles it.
_MOST_REPLAYED = 8


@attrs.define
class Speculation:
    drafter: Drafter
    pace: Pace
    #: The prompt and the reply so far.
    ids: list[int]
    #: What the drafter is working on, and since when.
    proposal: Future[Sequence[int] | None] | None = None
    started: float = 0.0


class Feed:
    """Each step is `ask`, `answer`, an `append` for each row that is used, and `end_step`.

    The first candidate computes the prompt in the session's own slot, and the others fork from there.
    """

    def __init__(
        self, caches: Caches, prompt: Query, *, index: int, is_alone: bool, speculation: Speculation | None
    ) -> None:
        self._caches = caches
        self._prompt = self._query = prompt
        self._is_first, self._is_alone = index == 0, is_alone
        self._speculation = speculation
        self._slot = prompt.slot if self._is_first else Slot(adapter=prompt.slot.adapter)
        self._keys = list(prompt.ids)
        self._drafts: Sequence[int] = ()
        self._accepted = 0
        self._is_replaying = False

    def ask(self, sampler: Sampler, most: int) -> Wanted:
        """`most` more tokens may be sampled. After a `Future` it is asked again."""
        if self._query.logits is None:  # The prompt, or a query that has had to wait for room.
            return [self._query] if self._query.slot is self._slot else []
        keys = self._keys
        if self._speculation:
            drafts = self._draft(self._speculation, sampler, most - 1)
            if isinstance(drafts, Future):
                return drafts
            self._drafts, self._accepted = drafts, 0
            keys = [*keys, *drafts] if drafts else keys
        self._query = Query(
            self._slot,
            keys,
            len(self._drafts) + 1,
            is_transient=self._is_alone,
            pictures=self._prompt.pictures,
        )
        return [self._query]

    def answer(self, report: Report) -> Floats | None:
        """A row of logits for the next token, and one more after each draft. None while it waits for room."""
        query = self._query
        if query is self._prompt:
            report.reused, report.embedding = query.reused or 0, query.embedding_seconds * 1000
            if not self._is_first:
                self._caches.fork(query.slot, self._slot)
        return query.logits

    def append(self, token: int) -> bool:
        """Take the token that was sampled from a row. Says whether the next row follows it."""
        self._keys.append(token)
        if not self._speculation:
            return False
        self._speculation.ids.append(token)
        is_right = self._accepted < len(self._drafts) and self._drafts[self._accepted] == token
        self._accepted += is_right
        return is_right

    def end_step(self, report: Report) -> float:
        """Gives the runtime's seconds."""
        if self._speculation and self._query is not self._prompt:
            drafted, accepted = len(self._drafts), self._accepted
            report.drafted += drafted
            report.accepted += accepted
            if accepted < drafted:
                self._caches.truncate(self._slot, len(self._keys) - 1)
            if drafted or not self._is_replaying:
                seconds = time.perf_counter() - self._speculation.started
                self._speculation.pace.record(drafted=drafted, accepted=accepted, seconds=seconds)
        return self._query.runtime_seconds if self._query.slot is self._slot else 0.0

    def close(self) -> None:
        if self._speculation:
            self._speculation.drafter.close()
        if not self._is_first:
            self._caches.release(self._slot)

    def _draft(
        self, speculation: Speculation, sampler: Sampler, most: int
    ) -> Sequence[int] | Future[Sequence[int] | None]:
        if proposal := speculation.proposal:
            speculation.proposal = None
            return proposal.result() or ()
        speculation.started, length = time.perf_counter(), len(self._keys)
        replayed = length - 1 - len(self._slot.ids)
        self._is_replaying = replayed > 0
        most = min(most, speculation.pace.length, self._caches.longest_in_context(length) - length)
        if not most or replayed >= _MOST_REPLAYED:
            return ()
        drafts = speculation.drafter.propose(speculation.ids, sampler, most)
        if isinstance(drafts, Future):
            speculation.proposal = drafts
        return drafts
