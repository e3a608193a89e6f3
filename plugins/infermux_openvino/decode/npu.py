"""The decoder over the NPU's LLM pipeline, which compiles a stateful model to fixed shapes.

The pipeline holds one sequence, and takes several tokens only at position zero, which also starts it afresh.
"""

from collections.abc import Sequence
from typing import Any

import attrs
from numpy.typing import ArrayLike

from infermux.plugin import (
    Cache,
    CacheFullError,
    CacheSpec,
    Decoder,
    DecoderInfo,
    Floats,
    LoadRequest,
    Step,
    UnsupportedFeatureError,
)
from infermux_openvino.decode.inference import Ports, Runner
from infermux_openvino.decode.inputs import LONG_CONTEXT, LORA, REPLACED
from infermux_openvino.decode.rows import remove_rows_input
from infermux_openvino.decode.stateful import StateLayout, sequence_feeds
from infermux_openvino.devices.compiling import compile_model
from infermux_openvino.devices.rotary_tables import use_rotary_tables
from infermux_openvino.runtime import ov

# Every step attends over the whole reserved cache, so a model's full window would make all of them slow.
_DEFAULT_CAPACITY = 2048
# The pipeline prefills longer prompts in chunks of this, and its longest prompt must be whole chunks.
_CHUNK_TOKENS = 1024
_ON_THE_CPU = {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
# The pipeline passes on no input but its own.
_NEEDS = {
    LORA: "LoRA adapters (supported_lora_ranks)",
    LONG_CONTEXT: "LongRoPE (Attention.long_rope_frequencies)",
    REPLACED: "images (input embeddings)",
}


@attrs.define(eq=False)
class NpuCache(Cache):
    #: Shared by all the caches of a decoder: the one, if any, whose tokens the pipeline holds.
    occupant: set["NpuCache"]
    length: int = 0
    first_token: int = 0

    def close(self) -> None:
        self.occupant.discard(self)


class NpuDecoder(Decoder[NpuCache]):
    def __init__(self, model: ov.Model, weights: str, request: LoadRequest, window: int | None) -> None:
        layout = StateLayout(model)
        _require_compilable(model, layout, request)
        bytes_per_token = layout.values_per_token * ov.Type.f16.size
        # Where the user asks for more than these bounds, the toolkit says which one is in the way.
        wanted = request.settings.max_num_tokens or _DEFAULT_CAPACITY
        capacity = min(wanted, window or wanted, max(1, request.kv_cache_bytes // bytes_per_token))
        remove_rows_input(model)  # The pipeline itself keeps only the last row.
        use_rotary_tables(model, capacity + _CHUNK_TOKENS)  # The last chunk of a prompt is padded.
        core = ov.Core()  # Its own, since the pipeline takes the CPU's settings from it.
        compiled = compile_model(core, model, weights, request, _properties(layout, capacity, request))
        ports = Ports(compiled)
        self._runner = Runner(ports)
        self._occupant: set[NpuCache] = set()
        self.info = DecoderInfo(
            vocab_size=ports.vocab_size,
            weights=weights,
            cache_type="float16",
            cache_bytes_per_token=bytes_per_token,
            capacity=wanted,
            max_step_tokens=capacity,
            preferred_step_tokens=capacity,
            max_sequences=1,
            prefill_from_zero=True,
        )

    def new_cache(self, spec: CacheSpec) -> NpuCache:
        return NpuCache(self._occupant)

    def forward(self, steps: Sequence[Step[NpuCache]]) -> list[Floats]:
        (step,) = steps
        if self._occupant - {step.cache}:  # The toolkit then evicts it, and lets sessions take turns.
            raise CacheFullError("The NPU holds one sequence at a time.")
        self._occupant.add(step.cache)
        if not step.cache.length:
            step.cache.first_token = step.tokens[0]
        logits = self._runner.run(steps, _feeds(step))
        step.cache.length += len(step.tokens)
        return [logits[: step.logit_rows]]

    def close(self) -> None:
        del self._runner


def _feeds(step: Step[NpuCache]) -> dict[str, ArrayLike]:
    """The pipeline takes a lone token for decoding even at position zero, where OpenVINO 2026.4 errs."""
    cache = step.cache
    if cache.length == 1:  # The next case left no cache to go on from.
        return sequence_feeds([cache.first_token, *step.tokens], 0)
    if not cache.length and len(step.tokens) == 1:  # A twin at the same position changes no logit.
        return sequence_feeds([cache.first_token] * 2, 0) | {"position_ids": [[0, 0]]}
    return sequence_feeds(step.tokens, cache.length)


def _require_compilable(model: ov.Model, layout: StateLayout, request: LoadRequest) -> None:
    if request.options.attention == "paged":
        raise UnsupportedFeatureError("openvino cannot page the cache of an NPU; use attention='auto'.")
    for start, need in _NEEDS.items():
        if any(port.get_any_name().startswith(start) for port in model.inputs):
            raise UnsupportedFeatureError(
                f"{request.model.name} needs {need} here, which openvino lacks on an NPU. Use another device."
            )
    if layout.state_values or len(set(layout.axes.values())) != 1:
        raise UnsupportedFeatureError(
            f"{request.model.name} has state other than keys and values of one layout, which openvino "
            "cannot keep on an NPU. Use another device."
        )
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and node.get_element_type() in (ov.Type.i8, ov.Type.u8):
            width = node.shape[1] if len(node.shape) == 2 else 0
            if width > 1 and width % 8:  # The pipeline would unpack it past the end of its buffer.
                raise UnsupportedFeatureError(
                    f"{request.model.name} has an int8 matrix of width {width}, and openvino takes only "
                    "multiples of 8 on an NPU. Use weights='float16', or another device."
                )


def _properties(layout: StateLayout, capacity: int, request: LoadRequest) -> dict[str, Any]:
    batch_axis, token_axis = next(iter(layout.axes.values()))
    prompt = max(2, capacity) + (-capacity % _CHUNK_TOKENS if capacity > _CHUNK_TOKENS else 0)
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": batch_axis,
        "NPUW_LLM_SEQ_LEN_DIM": token_axis,
        # Each turn prefills the whole history, so a prompt may fill the cache.
        "NPUW_LLM_MAX_PROMPT_LEN": prompt,
        "NPUW_LLM_MIN_RESPONSE_LEN": 1,
        "NPUW_LLM_PREFILL_CHUNK_SIZE": _CHUNK_TOKENS,
        **(_ON_THE_CPU if request.device.emulated else {}),
    }
