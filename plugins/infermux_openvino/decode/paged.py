"""The decoder over paged attention: sequences share one call, and forks share blocks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, ModelError, Step
from infermux_openvino.decode.blocks import BlockMemory
from infermux_openvino.decode.inference import Ports, Runner
from infermux_openvino.decode.inputs import foreign_inputs
from infermux_openvino.decode.pool import BlockPool, PagedCache
from infermux_openvino.runtime import ops, ov

_CACHE_INPUTS = ("key_cache.", "value_cache.")
_OTHER_INPUTS = {"input_ids", "position_ids", "past_lens", "subsequence_begins", "block_indices"}
_OTHER_INPUTS |= {"block_indices_begins", "max_context_len"}
_WINDOWS = ["infermux", "windows"]
_WINDOW_INPUT = 10


def note_windows(model: ov.Model, windows: Sequence[int]) -> None:
    """Paging drops attention's mask, and finds a window in it only in the patterns of a few exporters."""
    if any(windows):
        model.set_rt_info(",".join(map(str, windows)), _WINDOWS)


def page_model(model: ov.Model) -> None:
    """Turn the state of `model` into plain inputs, in place."""
    from openvino._offline_transformations import paged_attention_transformation

    paged_attention_transformation(model)
    if unknown := {
        name for name in foreign_inputs(model) - _OTHER_INPUTS if not name.startswith(_CACHE_INPUTS)
    }:
        raise ModelError(f"Paged, this model would need the inputs {', '.join(sorted(unknown)[:4])}.")
    if model.has_rt_info(_WINDOWS):
        for layer, window in enumerate(model.get_rt_info(_WINDOWS).astype(str).split(",")):
            (reader,) = model.input(f"key_cache.{layer}").get_target_inputs()
            reader.get_node().input(_WINDOW_INPUT).replace_source_output(
                ops.constant(np.int32(window)).output(0)
            )


class PagedDecoder(Decoder[PagedCache]):
    def __init__(
        self, compiled: ov.CompiledModel, weights: str, memory: BlockMemory, most_bytes: int
    ) -> None:
        ports = Ports(compiled)
        self._runner = Runner(ports)
        cache_ports = {name: port for name, port in ports.inputs.items() if name.startswith(_CACHE_INPUTS)}
        self._pool = BlockPool(self._runner.request, cache_ports, memory, most_bytes)
        # Of the last call, if that took one token.
        self._last_spec: CacheSpec | None = None
        self._last_blocks: list[int] = []
        self.info = DecoderInfo(
            vocab_size=ports.vocab_size,
            weights=weights,
            cache_bytes_per_token=self._pool.bytes_per_token,
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, Feature.BATCH, *ports.features},
        )

    def new_cache(self, spec: CacheSpec) -> PagedCache:
        return PagedCache(self._pool, spec)

    def forward(self, steps: Sequence[Step[PagedCache]]) -> list[Floats]:
        for step in steps:
            self._pool.extend(step.cache, len(step.tokens))
        first = steps[0]
        is_lone = len(steps) == len(first.tokens) == first.logit_rows == 1 and not first.embeddings
        if is_lone and first.cache.spec is self._last_spec and first.cache.blocks == self._last_blocks:
            return [self._decode(first.cache, first.tokens[0])]
        self._last_spec = None
        results = self._run(steps)
        if is_lone:
            self._last_spec, self._last_blocks = first.cache.spec, list(first.cache.blocks)
        return results

    def close(self) -> None:
        self._pool.close()
        del self._runner

    def _decode(self, cache: PagedCache, token: int) -> Floats:
        """Like the step before, so most of the inputs stand."""
        at = cache.length
        logits = self._runner.run_again(
            input_ids=token, position_ids=at, past_lens=at, max_context_len=at + 1
        )
        cache.length += 1
        return logits

    def _run(self, steps: Sequence[Step[PagedCache]]) -> list[Floats]:
        spans = [range(step.cache.length, step.cache.length + len(step.tokens)) for step in steps]
        feeds: dict[str, ArrayLike] = {
            "input_ids": [token for step in steps for token in step.tokens],
            "position_ids": [position for span in spans for position in span],
            "past_lens": [span.start for span in spans],
            "subsequence_begins": list(accumulate(map(len, spans), initial=0)),
            "block_indices": [block for step in steps for block in step.cache.blocks],
            "block_indices_begins": list(accumulate((len(step.cache.blocks) for step in steps), initial=0)),
            "max_context_len": max(span.stop for span in spans),
        }
        logits = self._runner.run(steps, feeds)
        for step in steps:
            step.cache.length += len(step.tokens)
        ends = accumulate(step.logit_rows for step in steps)
        return [logits[end - step.logit_rows : end] for step, end in zip(steps, ends, strict=True)]
