"""Lends out a context's sequences, and moves them to a larger context when its cells run out.

llama.cpp takes all of a context's memory at once, so one as large as `kv_cache_bytes` would be wasteful.
"""

from collections.abc import Sequence

import attrs

from infermux.plugin import CacheFullError, Floats, InferenceError
from infermux_llamacpp.context import Context, ContextSpec, Run, State
from infermux_llamacpp.model import Model


class Pool:
    def __init__(self, model: Model, spec: ContextSpec, most_cells: int) -> None:
        self._model, self._most_cells = model, most_cells
        self._context: Context | None = Context(model, spec)
        self._free = set(range(spec.sequences))

    @property
    def context(self) -> Context:
        if self._context is None:
            raise InferenceError("llama.cpp lost its KV cache while enlarging it. Load the model again.")
        return self._context

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise CacheFullError(f"llamacpp holds {self.context.spec.sequences} sequences at once.")
        taken = sorted(self._free)[:count]
        self._free.difference_update(taken)
        return taken

    def give_back(self, sequence: int) -> None:
        if self._context:
            self._context.cut(sequence, 0)
        self._free.add(sequence)

    def decode(self, runs: Sequence[Run]) -> Floats:
        while (logits := self.context.decode(runs)) is None:
            self._grow()
        return logits

    def write_state(self, sequence: int, state: State) -> None:
        while not self.context.write_state(sequence, state):
            self._grow()

    def close(self) -> None:
        if self._context:
            self._context.close()

    def _grow(self) -> None:
        spec = self.context.spec
        if spec.cells >= self._most_cells:
            raise CacheFullError(f"llamacpp's KV cache of {spec.cells} tokens is full.")
        held = self.context.read_all()
        self.context.close()  # First, since a GPU may not hold both.
        self._context = None
        try:
            context = Context(self._model, attrs.evolve(spec, cells=min(2 * spec.cells, self._most_cells)))
        except InferenceError:  # The device has no more memory.
            context, self._most_cells = Context(self._model, spec), spec.cells
        context.write_all(held)
        self._context = context
