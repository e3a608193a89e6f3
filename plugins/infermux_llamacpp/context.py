"""A context of llama.cpp: a pool of KV cells that numbered sequences share."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from infermux.plugin import Floats, InferenceError
from infermux_llamacpp.model import Model
from infermux_llamacpp.runtime import lib, logged_errors

#: llama.cpp rounds the size of a pool up to a multiple of this.
CELL_STEP = 256
MOST_STEP_TOKENS = 2048
_NO_ROOM = 1
_KV_TYPES = {"float32": lib.GGML_TYPE_F32, "float16": lib.GGML_TYPE_F16, "int8": lib.GGML_TYPE_Q8_0}
State = ctypes.Array[ctypes.c_uint8]


class Run(NamedTuple):
    """Tokens to append to a sequence."""

    sequence: int
    start: int
    tokens: Sequence[int]
    logit_rows: int


@attrs.frozen(kw_only=True)
class ContextSpec:
    cells: int
    sequences: int
    threads: int
    kv_type: str


class Context:
    def __init__(self, model: Model, spec: ContextSpec) -> None:
        self.spec, self._vocab_size = spec, model.vocab_size
        with logged_errors() as errors:
            self._handle = lib.llama_init_from_model(model.handle, _parameters(spec, model.on_gpu))
        if not self._handle:
            raise InferenceError(
                f"llama.cpp cannot make a KV cache of {spec.cells} tokens in {spec.kv_type} for "
                f"{model.name}: {next(iter(errors), 'it gives no reason'):.300}"
            )
        self._memory = lib.llama_get_memory(self._handle)
        self._batch = lib.llama_batch_ext_init(self._handle)

    def decode(self, runs: Sequence[Run]) -> Floats | None:
        """The wanted rows of logits, end to end. `None`, with nothing changed, if the pool is full."""
        batch, position = self._batch, ctypes.c_int32()
        lib.llama_batch_ext_clear(batch)
        for sequence, start, tokens, logit_rows in runs:
            for offset, token in enumerate(tokens):
                if (index := lib.llama_batch_ext_add_token(batch, sequence, token)) < 0:
                    raise InferenceError(f"llama.cpp refuses the token {token}, with the code {index}.")
                position.value = start + offset
                lib.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
                if offset >= len(tokens) - logit_rows:
                    lib.llama_batch_ext_set_output_logits(batch, index, True)
        with logged_errors() as errors:
            result = lib.llama_process(self._handle, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
        if result == _NO_ROOM:
            return None
        if result:
            raise InferenceError(f"llama.cpp failed with the code {result}. {' '.join(errors):.300}")
        if not (rows := sum(run.logit_rows for run in runs)):
            lib.llama_synchronize(self._handle)
            return np.empty((0, self._vocab_size), np.float32)
        return np.ctypeslib.as_array(lib.llama_get_logits(self._handle), (rows, self._vocab_size))

    def share(self, source: int, target: int) -> None:
        """Both then hold the same cells. Recurrent state is copied when either next changes it."""
        lib.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def cut(self, sequence: int, length: int) -> bool:
        """False if the sequence's state cannot go back that far."""
        return bool(lib.llama_memory_seq_rm(self._memory, sequence, length or -1, -1))

    def sequence_bytes(self, sequence: int) -> int:
        return int(lib.llama_state_seq_get_size(self._handle, sequence))

    def read_state(self, sequence: int) -> State:
        """The part of a sequence that `cut` cannot undo."""
        partial = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        state = _new_state(lib.llama_state_seq_get_size_ext(self._handle, sequence, partial))
        _require_whole(
            state, lib.llama_state_seq_get_data_ext(self._handle, state, len(state), sequence, partial)
        )
        return state

    def write_state(self, sequence: int, state: State) -> bool:
        """False if the pool has no room for it."""
        partial = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        return bool(lib.llama_state_seq_set_data_ext(self._handle, state, len(state), sequence, partial))

    def read_all(self) -> State:
        """Every sequence, with a cell that several share only once."""
        state = _new_state(lib.llama_state_get_size(self._handle))
        _require_whole(state, lib.llama_state_get_data(self._handle, state, len(state)))
        return state

    def write_all(self, state: State) -> None:
        _require_whole(state, lib.llama_state_set_data(self._handle, state, len(state)))

    def close(self) -> None:
        if self._handle:
            lib.llama_batch_ext_free(self._batch)
            lib.llama_free(self._handle)
        self._handle = self._memory = self._batch = None


def _parameters(spec: ContextSpec, on_gpu: bool) -> Any:
    parameters = lib.llama_context_default_params()
    parameters.n_ctx, parameters.n_seq_max, parameters.n_batch = spec.cells, spec.sequences, MOST_STEP_TOKENS
    parameters.n_threads = parameters.n_threads_batch = spec.threads
    parameters.type_k = parameters.type_v = _KV_TYPES[spec.kv_type]
    if spec.kv_type == "float32":  # Flash attention would round it to float16.
        parameters.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    parameters.offload_kqv = parameters.op_offload = on_gpu
    parameters.kv_unified = True  # So that a fork shares its cells.
    parameters.swa_full = True  # So that a sequence can go back past a sliding window.
    parameters.no_perf = True
    return parameters


def _new_state(size: int) -> State:
    return (ctypes.c_uint8 * size)()


def _require_whole(state: State, copied: int) -> None:
    if copied != len(state):
        raise InferenceError(f"llama.cpp copied {copied} of the {len(state)} bytes of its KV cache.")
