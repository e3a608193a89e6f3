"""The decoder over MLC's model-library interface."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import tvm
from tvm_ffi import Shape

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, InputError, Step
from infermux_mlc.devices import turn_on
from infermux_mlc.folder import Folder
from infermux_mlc.library import Library
from infermux_mlc.pool import PagedCache, PagePool
from infermux_mlc.program import MAX_ROWS

_SINGLE = ("embed", "prefill", "decode")
_BATCHED = ("batch_prefill", "batch_decode", "batch_verify")


class MLCDecoder(Decoder[PagedCache]):
    def __init__(self, library: Library, folder: Folder, pool_tokens: int) -> None:
        metadata, machine = library.metadata, library.machine
        self._library = library
        # Some of mlc-llm's architectures serve one sequence only.
        is_batched = all(map(machine.module.implements_function, _BATCHED))
        self._functions = {name: machine[name] for name in (*_SINGLE, *(_BATCHED if is_batched else ()))}
        self._reshape = tvm.get_global_func("vm.builtin.reshape")
        self._most_rows = min(metadata.get("max_batch_size", 1), MAX_ROWS)
        step_tokens = metadata["prefill_chunk_size"]
        self._pool = PagePool(library, tokens=pool_tokens, sequences=self._most_rows, step_tokens=step_tokens)
        # Within a sliding window nothing slides, so forks and rewinds stay exact.
        windows = (metadata.get(key, -1) for key in ("context_window_size", "sliding_window_size"))
        batch_features = {Feature.BATCH, Feature.MULTI_ROW_LOGITS} if is_batched else set()
        self.info = DecoderInfo(
            vocab_size=self._measure_vocabulary(),
            weights=folder.weights,
            cache_bytes_per_token=folder.layers * folder.layer_bytes_per_token,
            features={Feature.FORK, Feature.REWIND, *batch_features},
            capacity=min([pool_tokens, *(window for window in windows if window > 0)]),
            max_step_tokens=step_tokens,
            max_sequences=self._most_rows,
        )

    def new_cache(self, spec: CacheSpec) -> PagedCache:
        return self._pool.add()

    def forward(self, steps: Sequence[Step[PagedCache]]) -> list[Floats]:
        for step in steps:  # The library would read past its table.
            if not 0 <= min(step.tokens) <= max(step.tokens) < self.info.vocab_size:
                raise InputError(
                    f"mlc got a token id outside this model's vocabulary of {self.info.vocab_size}."
                )
        self._pool.require_room(steps)
        logits = self._run(steps)
        ends = accumulate(step.logit_rows for step in steps)
        return [logits[end - step.logit_rows : end] for step, end in zip(steps, ends, strict=True)]

    def close(self) -> None:
        self._pool.close()
        del self._functions, self._library

    def _run(self, steps: Sequence[Step[PagedCache]]) -> Floats:
        """The wanted rows, by the cheapest function that gives them."""
        tokens = [token for step in steps for token in step.tokens]
        ends = accumulate(len(step.tokens) for step in steps)
        rows = [
            row for step, end in zip(steps, ends, strict=True) for row in range(end - step.logit_rows, end)
        ]
        with turn_on(self._library.device), self._pool.appending(steps):
            embedded = self._functions["embed"](self._integers(tokens), self._library.parameters)
            if len(steps) == 1 and len(rows) <= 1:
                return self._call("decode" if len(tokens) == 1 else "prefill", embedded)
            if len(rows) == len(tokens) == len(steps):
                return self._call("batch_decode", embedded)
            if len(rows) <= self._most_rows:
                return self._call("batch_prefill", embedded, self._integers(rows or [0]))
            return self._call("batch_verify", embedded)[rows]

    def _call(self, name: str, embedded: Any, *positions: Any) -> Floats:
        count, width = embedded.shape
        x = self._reshape(embedded, Shape([count, 1, width] if name == "batch_decode" else [1, count, width]))
        logits = self._functions[name](x, *positions, self._pool.state, self._library.parameters)[0]
        on_host: Floats = logits.numpy()
        return on_host.reshape(-1, on_host.shape[-1])

    def _integers(self, values: Sequence[int]) -> Any:
        return tvm.runtime.tensor(np.array(values, np.int32), self._library.device)

    def _measure_vocabulary(self) -> int:
        """By a first step, which also shows at load whether the library runs here."""
        cache = self._pool.add()
        logits = self._run([Step(cache=cache, tokens=[0], logit_rows=1)])
        cache.close()
        return int(logits.shape[1])
