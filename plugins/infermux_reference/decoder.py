from collections.abc import Sequence
from typing import Self

import attrs
import threadpoolctl

from infermux.plugin import Adapter, Cache, CacheSpec, Decoder, DecoderInfo, Feature, Floats, Step
from infermux_reference.context import Context, Layers, States
from infermux_reference.operations import NumpyOperations


@attrs.define
class ReferenceCache(Cache):
    adapter: Adapter | None = None
    long_context: bool = False
    layers: Layers = attrs.Factory(dict)
    states: States = attrs.Factory(dict)
    length: int = 0

    def fork(self) -> Self:
        return attrs.evolve(self, layers=dict(self.layers), states=dict(self.states))

    def truncate(self, length: int) -> int:
        self.length = length
        return length

    def snapshot(self) -> States:
        return dict(self.states)

    def restore(self, snapshot: States, length: int) -> None:
        self.states, self.length = dict(snapshot), length

    def close(self) -> None:
        self.layers.clear()
        self.states.clear()


class ReferenceDecoder(Decoder[ReferenceCache]):
    def __init__(self, program: NumpyOperations, vocab_size: int, threads: int) -> None:
        self._program = program
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._threads = threads
        self.info = DecoderInfo(
            vocab_size=vocab_size,
            weights="float32",
            cache_bytes_per_token=program.cache_bytes_per_token,
            cache_type="float32",
            state_bytes=program.state_bytes,
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, *program.features},
        )

    def new_cache(self, spec: CacheSpec) -> ReferenceCache:
        return ReferenceCache(spec.adapter, spec.long_context)

    def forward(self, steps: Sequence[Step[ReferenceCache]]) -> list[Floats]:
        with self._blas.limit(limits=self._threads):
            return [self._run(step) for step in steps]

    def close(self) -> None:
        del self._program

    def _run(self, step: Step[ReferenceCache]) -> Floats:
        cache = step.cache
        context = Context(
            tokens=list(step.tokens),
            start=cache.length,
            logit_rows=step.logit_rows,
            layers=cache.layers,
            states=cache.states,
            adapter=cache.adapter,
            long_context=cache.long_context,
            embeddings=step.embeddings,
        )
        cache.length += len(step.tokens)
        return self._program.run(context)
