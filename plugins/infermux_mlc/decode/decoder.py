"""The decoder over MLC's model-library interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm_ffi import from_dlpack

from infermux.plugin import CacheSpec, Decoder, DecoderInfo, Feature, Floats, InputError, Step
from infermux_mlc.decode.library import Library
from infermux_mlc.decode.parameters import Parameters, ParameterSets
from infermux_mlc.decode.pool import PagedCache, PagePool, shape
from infermux_mlc.devices.discovery import CPU, turn_on
from infermux_mlc.format.folder import Folder
from infermux_mlc.format.program import MAX_ROWS, PAGE

_SINGLE = ("embed", "prefill", "decode")
_BATCHED = ("batch_prefill", "batch_decode", "batch_verify")


class MLCDecoder(Decoder[PagedCache]):
    def __init__(self, library: Library, folder: Folder, pool_tokens: int) -> None:
        metadata, machine = library.metadata, library.machine
        self._device, self._on_cpu = library.device, library.device == CPU
        self._parameters = ParameterSets(library, folder.program)
        # Some of mlc-llm's architectures serve one sequence only.
        is_batched = all(map(machine.module.implements_function, _BATCHED))
        self._functions = {name: machine[name] for name in (*_SINGLE, *(_BATCHED if is_batched else ()))}
        self._reshape = tvm.get_global_func("vm.builtin.reshape")
        self._item = tvm.get_global_func("vm.builtin.tuple_getitem")  # Quicker than indexing in Python.
        token = np.zeros(1, np.int32)
        self._token, self._token_tensor = token.data, from_dlpack(token)
        self._row_shape = shape(1, 1, folder.program.nodes[0].width) if folder.program else None
        self._decodes_in_place = self._on_cpu and folder.program is not None
        self._most_rows = min(metadata.get("max_batch_size", 1), MAX_ROWS)
        step_tokens = metadata["prefill_chunk_size"]
        self._pool = PagePool(library, tokens=pool_tokens, sequences=self._most_rows, step_tokens=step_tokens)
        # Within a sliding window nothing slides, so forks and rewinds stay exact.
        windows = (metadata.get(key, -1) for key in ("context_window_size", "sliding_window_size"))
        features = {
            Feature.FORK: True,
            Feature.REWIND: True,
            Feature.BATCH: is_batched,
            Feature.MULTI_ROW_LOGITS: is_batched,
            Feature.INPUT_EMBEDDINGS: folder.program is not None,
            Feature.LORA: self._parameters.takes_adapters,
        }
        self.info = DecoderInfo(
            vocab_size=self._measure_vocabulary(),
            weights=folder.weights,
            cache_type=folder.dtype,
            cache_bytes_per_token=folder.layers * folder.layer_bytes_per_token,
            features={feature for feature, is_present in features.items() if is_present},
            capacity=min([pool_tokens, *(window for window in windows if window > 0)]),
            max_step_tokens=step_tokens,
            max_sequences=self._most_rows,
        )

    def new_cache(self, spec: CacheSpec) -> PagedCache:
        return self._pool.add(self._parameters.for_cache(spec))

    def forward(self, steps: Sequence[Step[PagedCache]]) -> list[Floats]:
        if len(steps) == 1 and self._is_plain_decoding(steps[0]):
            return [self._decode(steps[0].cache, steps[0].tokens[0])]
        for step in steps:  # The library would read past its table.
            if not 0 <= min(step.tokens) <= max(step.tokens) < self.info.vocab_size:
                raise InputError(
                    f"mlc got a token id outside this model's vocabulary of {self.info.vocab_size}."
                )
        self._pool.require_room(steps)
        groups: dict[Parameters, list[Step[PagedCache]]] = {}
        for step in steps:
            groups.setdefault(step.cache.parameters, []).append(step)
        results = {}
        for group in groups.values():
            logits, start = self._run(group), 0
            for step in group:
                results[step.cache] = logits[start : (start := start + step.logit_rows)]
        return [results[step.cache] for step in steps]

    def close(self) -> None:
        self._pool.close()
        del self._functions, self._parameters

    def _is_plain_decoding(self, step: Step[PagedCache]) -> bool:
        return (
            self._decodes_in_place
            and len(step.tokens) == step.logit_rows == 1
            and step.embeddings is None
            and step.cache.length % PAGE > 0  # Its page has room.
            and 0 <= step.tokens[0] < self.info.vocab_size
        )

    def _decode(self, cache: PagedCache, token: int) -> Floats:
        """What `_run` does for one token, with nothing to build. Python is slow between two steps."""
        parameters, self._token[0] = cache.parameters.tensors, token
        self._pool.begin_forward((cache,), (1,))
        x = self._reshape(self._functions["embed"](self._token_tensor, parameters), self._row_shape)
        logits = self._item(self._functions["decode"](x, self._pool.state, parameters), 0)
        self._pool.end_forward()
        rows: Floats = np.from_dlpack(logits)[0]
        return rows

    def _run(self, steps: Sequence[Step[PagedCache]]) -> Floats:
        """The wanted rows of steps that share their parameters, by the cheapest function that gives them."""
        tokens: list[int] = []
        rows: list[int] = []
        for step in steps:
            tokens += step.tokens
            rows += range(len(tokens) - step.logit_rows, len(tokens))
        with turn_on(self._device):
            if len(steps) == 1 and len(rows) <= 1:
                return self._call("decode" if len(tokens) == 1 else "prefill", steps, tokens)
            if len(rows) == len(tokens) == len(steps):
                return self._call("batch_decode", steps, tokens)
            if len(rows) <= self._most_rows:
                return self._call("batch_prefill", steps, tokens, self._integers(rows or [0]))
            return self._call("batch_verify", steps, tokens)[rows]

    def _call(
        self, name: str, steps: Sequence[Step[PagedCache]], tokens: list[int], *positions: Any
    ) -> Floats:
        parameters = steps[0].cache.parameters.tensors
        self._pool.begin_forward([step.cache for step in steps], [len(step.tokens) for step in steps])
        embedded = self._functions["embed"](self._integers(tokens), parameters)
        _replace_rows(embedded, steps)
        count, width = embedded.shape
        x = self._reshape(
            embedded, shape(count, 1, width) if name == "batch_decode" else shape(1, count, width)
        )
        logits = self._item(self._functions[name](x, *positions, self._pool.state, parameters), 0)
        self._pool.end_forward()
        on_host = np.from_dlpack(logits) if self._on_cpu else logits.numpy()
        return np.asarray(on_host, np.float32).reshape(-1, on_host.shape[-1])

    def _integers(self, values: Sequence[int]) -> Any:
        array = np.array(values, np.int32)
        return from_dlpack(array) if self._on_cpu else tvm.runtime.tensor(array, self._device)

    def _measure_vocabulary(self) -> int:
        """By a first step, which also shows at load whether the library runs here."""
        cache = self._pool.add(self._parameters.plain)
        logits = self._run([Step(cache=cache, tokens=[0], logit_rows=1)])
        cache.close()
        return int(logits.shape[1])


def _replace_rows(embedded: Any, steps: Sequence[Step[PagedCache]]) -> None:
    start = 0
    for step in steps:
        if step.embeddings:
            rows = embedded.numpy()
            rows[start:][list(step.embeddings.positions)] = step.embeddings.rows
            embedded.copyfrom(rows)
        start += len(step.tokens)
