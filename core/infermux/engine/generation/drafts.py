"""Guesses the next tokens, so that one step can check several. A guess never changes what is sampled."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from infermux.engine.planning import Limits
from infermux.engine.worker.jobs import Job, Steps
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Key, Query, Slot
from infermux.engine.worker.thread import Worker
from infermux.sampling.sampler import Sampler

_PLACES_TRIED = 16
_TRUSTED_MATCH = 4
_LONGEST_PAUSE = 32
_POLL_SECONDS = 0.002


class Drafter(Protocol):
    def catch_up(self, ids: list[int]) -> Steps:
        """Read the prompt."""

    def propose(self, ids: list[int], sampler: Sampler, most: int) -> Sequence[int]:
        """Up to `most` tokens that `sampler` may draw after `ids`, which only ever grow."""

    def close(self) -> None: ...


class LookupDrafter:
    """Proposes what followed the latest tokens before. The longer the match, the more it proposes."""

    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._indexed = 2
        self._least_match = 2
        self._latest: tuple[int, int] | None = None  # The position and the token of the last first guess.

    def catch_up(self, ids: list[int]) -> Steps:
        yield from ()

    def propose(self, ids: list[int], sampler: Sampler, most: int) -> Sequence[int]:
        if self._latest and ids[self._latest[0]] != self._latest[1]:  # Short matches mislead in this text.
            self._least_match = min(self._least_match + 1, _TRUSTED_MATCH)
        self._latest = None
        for at in range(self._indexed, len(ids)):
            self._after[ids[at - 2], ids[at - 1]].append(at)
        self._indexed = max(2, len(ids))
        places = self._after.get((ids[-2], ids[-1]), [])[-_PLACES_TRIED:]
        matched, at = max(((_matching(ids, at, most + _TRUSTED_MATCH), at) for at in places), default=(0, 0))
        if matched < self._least_match:
            return ()
        self._latest = len(ids), ids[at]
        return ids[at : at + min(most, matched)]

    def close(self) -> None:
        pass


def _matching(ids: list[int], at: int, most: int) -> int:
    """How many tokens before `at` are the same as those at the end."""
    most = min(most, at)
    return next((back for back in range(most) if ids[at - 1 - back] != ids[-1 - back]), most)


class ModelDrafter:
    """Samples from another engine with the same noise, so that it guesses sampled tokens too."""

    def __init__(self, worker: Worker, prefixes: PrefixCache, limits: Limits, width: int) -> None:
        """`limits` are the draft model's, and `width` is that of the main model's logits."""
        self._worker = worker
        self._prefixes = prefixes
        self._max_tokens, self._own_width = limits.max_num_tokens, limits.vocab_size
        self._width = width
        self._slot = Slot()

    def catch_up(self, ids: list[int]) -> Steps:
        def read(job: Job[None]) -> Steps:
            yield [Query(self._slot, self._readable(ids[: self._max_tokens]), is_prompt=True)]

        job = Job(read, self._worker.wake)
        try:
            self._worker.submit(job)
            while not job.has_result:
                time.sleep(_POLL_SECONDS)
                yield ()  # Other sessions get a step, and a cancel is seen.
            job.result()
        finally:
            job.cancel()

    def propose(self, ids: list[int], sampler: Sampler, most: int) -> Sequence[int]:
        def guess(job: Job[list[int]]) -> Steps:
            ahead, guesser = list(ids), sampler.copy()
            while len(ahead) < min(len(ids) + most, self._max_tokens):
                query = Query(self._slot, self._readable(ahead))
                yield [query]
                assert query.logits is not None
                row = query.logits[-1, : self._width]  # Models pad their vocabularies differently.
                ahead.append(
                    guesser.sample(np.pad(row, (0, self._width - len(row)), constant_values=-np.inf))
                )
            job.post(ahead[len(ids) :])

        job = Job(guess, self._worker.wake)
        self._worker.submit(job)
        return job.result() or ()

    def close(self) -> None:
        self._worker.post(lambda: self._prefixes.keep(self._slot))

    def _readable(self, ids: list[int]) -> list[Key]:
        """The main model may sample from padding that the draft model lacks."""
        return [token if token < self._own_width else 0 for token in ids]


class Pace:
    """How far to guess. After a miss it guesses less far, and pauses if guessing has not paid."""

    def __init__(self, most: int) -> None:
        self._most = self._length = most
        self._pause = self._last_pause = 0
        self._plain_seconds = 0.0  # A step without drafts, once one has been seen.
        self._tokens, self._seconds = 0, 0.0  # Of the steps with drafts since the last miss.

    @property
    def length(self) -> int:
        return 0 if self._pause else self._length

    def record(self, *, drafted: int, accepted: int, seconds: float) -> None:
        if not drafted:
            self._pause = max(0, self._pause - 1)
            self._plain_seconds = (seconds + (self._plain_seconds or seconds)) / 2
            return
        self._tokens, self._seconds = self._tokens + accepted + 1, self._seconds + seconds
        if accepted == drafted:
            self._length = min(self._most, 2 * self._length)
            return
        self._length = min(self._most, max(accepted + 1, self._length // 2))
        # A lone token saved no step, even if a stall has made plain steps look slow.
        has_paid = self._tokens > 1 and self._seconds < self._tokens * self._plain_seconds
        self._pause = self._last_pause = 0 if has_paid else min(2 * self._last_pause or 1, _LONGEST_PAUSE)
        self._tokens, self._seconds = 0, 0.0
