"""The decoder over paged attention: sequences share one call, and forks share blocks."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import attrs
from numpy.typing import ArrayLike

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, Step
from infermux_openvino.decode.blocks import BlockMemory
from infermux_openvino.decode.inference import Ports, Runner
from infermux_openvino.decode.paged_cache import SPARE_TOKENS, PagedCache, Pages, State
from infermux_openvino.decode.paging import CACHE_INPUTS, STATE_INPUTS, Rings, ring_prefix
from infermux_openvino.decode.pool import BlockPool, block_shape
from infermux_openvino.runtime import ov, type_name

Steps = Sequence[Step[PagedCache]]
# The kernels write a state at this interval and after a step's last token. With 0, the scan's writes none.
_NEVER = 2**30


class PagedDecoder(Decoder[PagedCache]):
    def __init__(
        self, compiled: ov.CompiledModel, weights: str, rings: Rings, memory: BlockMemory, most_bytes: int
    ) -> None:
        ports = Ports(compiled)
        self._runner = Runner(ports)
        values = ports.inputs["value_cache.0"]
        # A block of values is `[heads, tokens, head size]` on every device; keys are laid out in other ways.
        block_size = block_shape(values)[1]

        def pool(names: Collection[str]) -> BlockPool:
            made = BlockPool(self._runner.request, {name: ports.inputs[name] for name in names}, memory)
            made.first_blocks = min(memory.first_tokens // block_size, most_bytes // (made.block_bytes or 1))
            return made

        whole = {name for name in ports.inputs if name.startswith(CACHE_INPUTS)}.difference(*rings.values())
        recurrent = [name for name in ports.inputs if name.startswith(STATE_INPUTS)]
        self._empty = empty = PagedCache(
            CacheSpec(max_tokens=0),
            Pages(pool(whole), block_size),
            [Pages(pool(names), block_size, window) for window, names in rings.items()],
            [_zero_state(pool(recurrent))] if recurrent else [],
        )
        self._ring_prefixes = list(map(ring_prefix, rings))
        # Of the last call, if that took one token.
        self._last_spec: CacheSpec | None = None
        self._last_blocks: list[list[int]] = []
        self.info = DecoderInfo(
            vocab_size=ports.vocab_size,
            weights=weights,
            cache_type=type_name(values.get_element_type()),
            cache_bytes_per_token=empty.pages.pool.block_bytes // block_size,
            state_bytes=sum(state.pool.block_bytes for state in empty.states),
            ring_bytes=sum(
                (ring.blocks_for(window + SPARE_TOKENS) + 1) * ring.pool.block_bytes
                for window, ring in zip(rings, empty.rings, strict=True)
            ),
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, Feature.BATCH, *ports.features},
        )

    def new_cache(self, spec: CacheSpec) -> PagedCache:
        return attrs.evolve(self._empty.fork(), spec=spec)

    def forward(self, steps: Steps) -> list[Floats]:
        for step in steps:
            step.cache.reserve(len(step.tokens))
        first = steps[0]
        is_lone = len(steps) == len(first.tokens) == first.logit_rows == 1 and not first.embeddings
        blocks = [list(part.blocks) for part in first.cache.parts] if is_lone else []
        if is_lone and first.cache.spec is self._last_spec and blocks == self._last_blocks:
            results = [self._decode(first.cache, first.tokens[0])]
        else:
            self._last_spec = None
            results = self._run(steps)
            if is_lone:
                self._last_spec, self._last_blocks = first.cache.spec, blocks
        for step in steps:
            step.cache.advance(len(step.tokens))
        return results

    def close(self) -> None:
        for part in self._empty.parts:
            part.pool.close()
        del self._runner

    def _decode(self, cache: PagedCache, token: int) -> Floats:
        """Like the step before, so most of the inputs stand."""
        at = cache.length
        changes = {"input_ids": token, "position_ids": at, "past_lens": at, "max_context_len": at + 1}
        for prefix, ring in zip(self._ring_prefixes, cache.rings, strict=True):
            changes[f"{prefix}past_lens"] = at - ring.start
            changes[f"{prefix}max_context_len"] = at - ring.start + 1
        if cache.states:
            changes["la.past_lens"] = at
        return self._runner.run_again(changes)

    def _run(self, steps: Steps) -> list[Floats]:
        caches = [step.cache for step in steps]
        spans = [range(step.cache.length, step.cache.length + len(step.tokens)) for step in steps]
        feeds: dict[str, ArrayLike] = {
            "input_ids": [token for step in steps for token in step.tokens],
            "position_ids": [position for span in spans for position in span],
            "subsequence_begins": list(accumulate(map(len, spans), initial=0)),
            **_table("", [cache.pages for cache in caches], spans),
        }
        for index, prefix in enumerate(self._ring_prefixes):
            feeds |= _table(prefix, [cache.rings[index] for cache in caches], spans)
        if states := [state for cache in caches for state in cache.states]:
            feeds |= {
                "la.past_lens": [span.start for span in spans],
                "la.block_indices": [
                    state.blocks[end] for state in states for end in (0, -1)
                ],  # Read, written.
                "la.block_indices_begins": range(0, 2 * len(states) + 1, 2),
                "la.cache_interval": [_NEVER] * len(states),
            }
        logits = self._runner.run(steps, feeds)
        ends = accumulate(step.logit_rows for step in steps)
        return [logits[end - step.logit_rows : end] for step, end in zip(steps, ends, strict=True)]


def _zero_state(pool: BlockPool) -> State:
    blocks = pool.allocate(1)
    pool.clear(blocks[0])
    return State(pool, blocks)


def _table(prefix: str, pages: Sequence[Pages], spans: Sequence[range]) -> dict[str, ArrayLike]:
    pairs = list(zip(pages, spans, strict=True))
    return {
        f"{prefix}past_lens": [span.start - own.start for own, span in pairs],
        f"{prefix}block_indices": [block for own in pages for block in own.blocks],
        f"{prefix}block_indices_begins": list(accumulate((len(own.blocks) for own in pages), initial=0)),
        f"{prefix}max_context_len": max(span.stop - own.start for own, span in pairs),
    }
