"""The decoder over paged attention: sequences share one call, and forks share blocks."""

from collections.abc import Sequence
from itertools import accumulate

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, ModelError, Step
from infermux_openvino.blocks import BlockMemory
from infermux_openvino.inference import Ports
from infermux_openvino.pool import BlockPool, PagedCache
from infermux_openvino.rows import ROWS
from infermux_openvino.runtime import ov

_CACHE_INPUTS = ("key_cache.", "value_cache.")
_OTHER_INPUTS = {"input_ids", "position_ids", "past_lens", "subsequence_begins", "block_indices"}
_OTHER_INPUTS |= {"block_indices_begins", "max_context_len", ROWS}


def page_model(model: ov.Model) -> None:
    """Turn the state of `model` into plain inputs, in place."""
    from openvino._offline_transformations import paged_attention_transformation

    paged_attention_transformation(model)
    names = {port.get_any_name() for port in model.inputs}
    if unknown := {name for name in names - _OTHER_INPUTS if not name.startswith(_CACHE_INPUTS)}:
        raise ModelError(f"Paged, this model would need the inputs {', '.join(sorted(unknown)[:4])}.")


class PagedDecoder(Decoder[PagedCache]):
    def __init__(self, compiled: ov.CompiledModel, weights: str, memory: BlockMemory) -> None:
        self._ports = Ports(compiled)
        self._request = compiled.create_infer_request()
        cache_ports = {
            name: port for name, port in self._ports.inputs.items() if name.startswith(_CACHE_INPUTS)
        }
        self._pool = BlockPool(self._request, cache_ports, memory)
        self.info = DecoderInfo(
            vocab_size=self._ports.vocab_size,
            weights=weights,
            cache_bytes_per_token=self._pool.bytes_per_token,
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, Feature.BATCH},
        )

    def new_cache(self, spec: CacheSpec) -> PagedCache:
        return PagedCache(self._pool)

    def forward(self, steps: Sequence[Step[PagedCache]]) -> list[Floats]:
        for step in steps:
            self._pool.extend(step.cache, len(step.tokens))
        spans = [range(step.cache.length, step.cache.length + len(step.tokens)) for step in steps]
        begins = list(accumulate(map(len, spans), initial=0))
        feeds = {
            "input_ids": [token for step in steps for token in step.tokens],
            "position_ids": [position for span in spans for position in span],
            "past_lens": [span.start for span in spans],
            "subsequence_begins": begins,
            "block_indices": [block for step in steps for block in step.cache.blocks],
            "block_indices_begins": list(accumulate((len(step.cache.blocks) for step in steps), initial=0)),
        }
        rows = [
            row
            for step, end in zip(steps, begins[1:], strict=True)
            for row in range(end - step.logit_rows, end)
        ]
        longest = max(span.stop for span in spans)
        logits = self._ports.infer(self._request, {**feeds, "max_context_len": longest}, rows)
        for step in steps:
            step.cache.length += len(step.tokens)
        ends = accumulate(step.logit_rows for step in steps)
        return [logits[end - step.logit_rows : end] for step, end in zip(steps, ends, strict=True)]

    def close(self) -> None:
        self._pool.close()
        del self._request, self._ports
