"""Runs any decoder-only ONNX graph with a KV cache."""

from collections.abc import Sequence

import numpy as np

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, Step
from infermux_onnxruntime.cache import Array, ConcatenatingCache, InPlaceCache, OnnxCache
from infermux_onnxruntime.device_cache import ConcatenatingDeviceCache, InPlaceDeviceCache
from infermux_onnxruntime.provider import Provider
from infermux_onnxruntime.runtime import ort
from infermux_onnxruntime.survey import Survey


class OnnxDecoder(Decoder[OnnxCache]):
    def __init__(self, session: ort.InferenceSession, provider: Provider, survey: Survey) -> None:
        self._session = session
        self._provider = provider
        self._survey = survey
        self.info = DecoderInfo(
            vocab_size=survey.vocab_size,
            weights=survey.weights,
            cache_bytes_per_token=sum(t.heads * t.head_size * t.dtype.itemsize for t in survey.cache),
            features={
                Feature.FORK,
                Feature.REWIND,
                *([Feature.MULTI_ROW_LOGITS] if survey.has_all_rows else []),
            },
            max_step_tokens=provider.max_step_tokens,
            # Other exporters' graphs compute logits for every token of a step.
            preferred_step_tokens=256 if "logit_rows" in survey.inputs else 128,
        )

    def new_cache(self, spec: CacheSpec) -> OnnxCache:
        in_place = self._survey.appends_in_place and self._provider.appends_in_place
        on_host = InPlaceCache if in_place else ConcatenatingCache
        on_device = InPlaceDeviceCache if in_place else ConcatenatingDeviceCache
        kind = on_device if self._provider.memory else on_host
        return kind(self._session, self._provider, self._survey.cache, spec.max_tokens)

    def forward(self, steps: Sequence[Step[OnnxCache]]) -> list[Floats]:
        return [self._run(step) for step in steps]

    def close(self) -> None:
        with self._provider.lock:
            del self._session

    def _run(self, step: Step[OnnxCache]) -> Floats:
        feeds = {name: np.asarray(_feed(name, step), dtype) for name, dtype in self._survey.inputs.items()}
        logits = step.cache.run(feeds, len(step.tokens))
        return logits[0, logits.shape[1] - step.logit_rows :].astype(np.float32, copy=False)


def _feed(name: str, step: Step[OnnxCache]) -> Array:
    start, count = step.cache.length, len(step.tokens)
    match name:
        case "input_ids":
            return np.array([step.tokens])
        case "attention_mask":
            return np.ones((1, start + count), np.int64)
        case "position_ids":
            return np.arange(start, start + count)[None]
        case "logit_rows":
            return np.arange(count - max(1, step.logit_rows), count)
        case _:  # use_cache_branch
            return np.array([start > 0])
