"""Guesses the next tokens, so that one step can check several. A guess never changes what is sampled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from infermux.engine.limits import Limits
from infermux.engine.worker.jobs import Job, Routine
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Key, Query, Slot
from infermux.engine.worker.thread import Worker
from infermux.sampling.sampler import Sampler

_PLACES_TRIED = 16
_TRUSTED_MATCH = 4


class Drafter(Protocol):
    def catch_up(self, ids: list[int]) -> Routine:
        """Read the prompt."""

    def propose(
        self, ids: list[int], sampler: Sampler, most: int
    ) -> Sequence[int] | Future[Sequence[int] | None]:
        """Up to `most` tokens that `sampler` may draw after `ids`, which only ever grow. It never blocks."""

    def close(self) -> None: ...


class LookupDrafter:
    """Proposes what followed the latest tokens before. The longer the match, the more it proposes."""

    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._indexed = 2
        self._least_match = 2
        self._latest: tuple[int, int] | None = None  # The position and the token of the last first guess.

    def catch_up(self, ids: list[int]) -> Routine:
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
        self._max_num_tokens, self._own_width = limits.max_num_tokens, limits.vocab_size
        self._width = width
        self._slot = Slot()
        self._keys: list[Key] = []
        self._job: Job[Sequence[int]] | None = None

    def catch_up(self, ids: list[int]) -> Routine:
        def read(job: Job[Sequence[int]]) -> Routine:
            # Near its end, a draft model with recurrent state takes a snapshot for the next prompt.
            yield [Query(self._slot, keys, is_prompt=True, bookmarks=[len(keys) - 1])]

        keys = self._readable(ids)[: self._max_num_tokens]
        yield (done := self._start(read))
        done.result()

    def propose(self, ids: list[int], sampler: Sampler, most: int) -> Future[Sequence[int] | None]:
        def guess(job: Job[Sequence[int]]) -> Routine:
            drafts: list[int] = []
            while len(drafts) < most and len(keys) < self._max_num_tokens:
                query = Query(self._slot, keys)
                yield [query]
                assert query.logits is not None
                row = query.logits[-1, : self._width]  # Models pad their vocabularies differently.
                drafts.append(
                    guesser.sample(np.pad(row, (0, self._width - len(row)), constant_values=-np.inf))
                )
                keys.append(self._own(drafts[-1]))
            job.post(drafts)

        keys, guesser = self._readable(ids), sampler.copy()
        return self._start(guess)

    def close(self) -> None:
        if self._job is not None:
            self._job.cancel()
        self._worker.post(lambda: self._prefixes.keep(self._slot))

    def _start(self, routine: Callable[[Job[Sequence[int]]], Routine]) -> Future[Sequence[int] | None]:
        self._job = Job(routine, self._worker.wake)
        future = self._job.as_future()
        self._worker.submit(self._job)
        return future

    def _readable(self, ids: list[int]) -> list[Key]:
        self._keys += map(self._own, ids[len(self._keys) :])
        return list(self._keys)

    def _own(self, token: int) -> int:
        """The main model may sample from padding that the draft model lacks."""
        return token if token < self._own_width else 0
