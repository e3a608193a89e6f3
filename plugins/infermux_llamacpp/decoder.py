"""The `Decoder`. A cache is one of llama.cpp's sequences, from its first token on."""

import itertools
from collections.abc import Sequence
from typing import Self

import attrs

from infermux.plugin import Cache, CacheSpec, Decoder, DecoderInfo, Feature, Floats, InferenceError, Step
from infermux_llamacpp.context import MOST_STEP_TOKENS, Run, State
from infermux_llamacpp.model import Model
from infermux_llamacpp.pool import Pool
from infermux_llamacpp.sizing import Sizes

# llama.cpp's own physical batch.
_STEP_TOKENS = 512


@attrs.define(eq=False)
class LlamaCppCache(Cache):
    pool: Pool
    sequence: int | None = None
    length: int = 0

    def fork(self) -> Self:
        if self.sequence is None:
            return attrs.evolve(self)
        [sequence] = self.pool.take(1)
        self.pool.context.share(self.sequence, sequence)
        return attrs.evolve(self, sequence=sequence)

    def truncate(self, length: int) -> int:
        if self.sequence is not None and length < self.length:
            self.length = length
            if not length or not self.pool.context.cut(self.sequence, length):
                self.close()
        return self.length

    def snapshot(self) -> State:
        assert self.sequence is not None
        return self.pool.context.read_state(self.sequence)

    def restore(self, snapshot: State, length: int) -> None:
        assert self.sequence is not None
        self.pool.write_state(self.sequence, snapshot)
        if not self.pool.context.cut(self.sequence, length):
            raise InferenceError(f"llama.cpp cannot take a sequence back to its first {length} tokens.")
        self.length = length

    def close(self) -> None:
        if self.sequence is not None:
            self.pool.give_back(self.sequence)
        self.sequence, self.length = None, 0


class LlamaCppDecoder(Decoder[LlamaCppCache]):
    def __init__(self, model: Model, sizes: Sizes, weights: str) -> None:
        self._model, self._pool = model, Pool(model, sizes.first, sizes.most_cells)
        most_step_tokens = min(MOST_STEP_TOKENS, sizes.first.cells)
        self.info = DecoderInfo(
            vocab_size=model.vocab_size,
            weights=weights,
            cache_bytes_per_token=sizes.token_bytes,
            state_bytes=sizes.state_bytes,
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, Feature.BATCH},
            capacity=sizes.capacity,
            max_step_tokens=most_step_tokens,
            preferred_step_tokens=min(_STEP_TOKENS, most_step_tokens),
            max_sequences=sizes.first.sequences,
        )

    def new_cache(self, spec: CacheSpec) -> LlamaCppCache:
        return LlamaCppCache(self._pool)

    def forward(self, steps: Sequence[Step[LlamaCppCache]]) -> list[Floats]:
        empty = [step.cache for step in steps if step.cache.sequence is None]
        for cache, sequence in zip(empty, self._pool.take(len(empty)), strict=True):
            cache.sequence = sequence
        try:
            logits = self._pool.decode([_run(step) for step in steps])
        except BaseException:
            for cache in empty:
                cache.close()
            raise
        for step in steps:
            step.cache.length += len(step.tokens)
        bounds = itertools.accumulate((step.logit_rows for step in steps), initial=0)
        return [logits[start:stop] for start, stop in itertools.pairwise(bounds)]

    def close(self) -> None:
        self._pool.close()
        self._model.close()


def _run(step: Step[LlamaCppCache]) -> Run:
    assert step.cache.sequence is not None
    return Run(step.cache.sequence, step.cache.length, step.tokens, step.logit_rows)
