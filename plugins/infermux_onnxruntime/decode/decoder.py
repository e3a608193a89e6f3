"""Runs any decoder-only ONNX graph with a KV cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from infermux.plugin import Adapter, CacheSpec, Decoder, DecoderInfo, Feature, Floats, LoadRequest, Step
from infermux_onnxruntime.decode.cache import ConcatenatingCache, OnnxCache, capacity_for
from infermux_onnxruntime.decode.device_cache import ConcatenatingDeviceCache, InPlaceDeviceCache
from infermux_onnxruntime.decode.feeds import Array, adapter_feeds, step_feeds
from infermux_onnxruntime.decode.in_place_cache import InPlaceCache
from infermux_onnxruntime.decode.interface import LEAST_WINDOWS, Interface
from infermux_onnxruntime.decode.shelf import SPARE_TOKENS, STEP_TOKENS, Shelves
from infermux_onnxruntime.devices.provider import Provider
from infermux_onnxruntime.runtime import ort


class OnnxDecoder(Decoder[OnnxCache]):
    def __init__(
        self, session: ort.InferenceSession, provider: Provider, interface: Interface, request: LoadRequest
    ) -> None:
        self._session = session
        self._provider = provider
        in_place = interface.appends_in_place and provider.appends_in_place
        token_bytes = sum(tensor.bytes_per_token for tensor in interface.cache)
        ring_tokens = interface.window + SPARE_TOKENS + STEP_TOKENS
        # No batch reserves more addresses than the budget.
        self._token_budget = request.kv_cache_bytes // max(1, token_bytes)
        longest = min(self._token_budget, request.settings.max_num_tokens or self._token_budget)
        # Each cache's rings count in full, which would be waste where no sequence gets far past them.
        if (
            provider.memory
            or not in_place
            or longest < max(LEAST_WINDOWS * interface.window, 2 * ring_tokens)
        ):
            interface = interface.without_rings()
        self._interface = interface
        ring_token_bytes = sum(tensor.bytes_per_token for tensor in interface.cache if tensor.window)
        on_host = partial(InPlaceCache, Shelves(interface)) if in_place else ConcatenatingCache
        on_device = InPlaceDeviceCache if in_place else ConcatenatingDeviceCache
        self._make_cache: Callable[..., OnnxCache] = on_device if provider.memory else on_host
        self._no_adapter = adapter_feeds(interface.adapter_inputs, None)
        self._adapters: WeakKeyDictionary[Adapter, dict[str, Array]] = WeakKeyDictionary()
        features = {
            Feature.FORK: True,
            Feature.REWIND: True,
            Feature.MULTI_ROW_LOGITS: interface.has_all_rows,
            Feature.BATCH: interface.takes_batches and in_place and not provider.memory,
            Feature.INPUT_EMBEDDINGS: "embeddings" in interface.inputs,
            Feature.LORA: bool(interface.adapter_inputs),
        }
        self.info = DecoderInfo(
            vocab_size=interface.vocab_size,
            weights=interface.weights,
            cache_bytes_per_token=token_bytes - ring_token_bytes,
            cache_type=interface.pasts[0].dtype,
            state_bytes=sum(state.bytes for state in interface.states),
            ring_bytes=ring_tokens * ring_token_bytes,
            features={feature for feature, present in features.items() if present},
            max_step_tokens=provider.max_step_tokens,
            # Other exporters' graphs compute logits for every token of a step.
            preferred_step_tokens=STEP_TOKENS if "logit_rows" in interface.inputs else 128,
        )

    def new_cache(self, spec: CacheSpec) -> OnnxCache:
        if spec.adapter and spec.adapter not in self._adapters:
            self._adapters[spec.adapter] = adapter_feeds(self._interface.adapter_inputs, spec.adapter)
        feeds = self._adapters[spec.adapter] if spec.adapter else self._no_adapter
        return self._make_cache(self._session, self._provider, self._interface, spec, feeds)

    def forward(self, steps: Sequence[Step[OnnxCache]]) -> list[Floats]:
        if len(steps) == 1 and (logits := steps[0].cache.repeat(steps[0])) is not None:
            return [logits]
        results: dict[OnnxCache, Floats] = {}
        for batch in self._batches(steps):
            first, *others = batch
            for step in batch:
                step.cache.make_room(len(step.tokens))
            feeds = step_feeds(self._interface.inputs, batch)
            if others:
                logits = first.cache.lead([step.cache for step in others], feeds)
            else:
                logits = first.cache.run(feeds, len(first.tokens))
            for step, rows in zip(batch, logits, strict=True):
                results[step.cache] = rows[len(rows) - step.logit_rows :].astype(np.float32, copy=False)
        return [results[step.cache] for step in steps]

    def close(self) -> None:
        with self._provider.lock:
            del self._session, self._make_cache

    def _batches(self, steps: Sequence[Step[Any]]) -> Iterator[list[Step[Any]]]:
        """Steps of one token share a run if they share an adapter. Longer ones are bound by arithmetic."""
        by_adapter: defaultdict[Adapter | None, list[Step[Any]]] = defaultdict(list)
        for step in steps:
            if len(step.tokens) == 1 and step.embeddings is None and Feature.BATCH in self.info.features:
                by_adapter[step.cache.spec.adapter].append(step)
            else:
                yield [step]
        for waiting in by_adapter.values():
            waiting.sort(key=lambda step: -step.cache.length)
            while waiting:
                longest = waiting[0].cache
                most = max(1, self._token_budget // capacity_for(longest.length + 1, longest.spec.max_tokens))
                batch, waiting[:most] = waiting[:most], []
                if len(batch) > 1:
                    InPlaceCache.line_up([step.cache for step in batch], most)
                    batch.sort(key=lambda step: step.cache.slot)
                yield batch
