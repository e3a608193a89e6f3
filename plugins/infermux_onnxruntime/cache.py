"""The two ways in which ONNX decoders keep their keys and values."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Cache
from infermux_onnxruntime.provider import Provider
from infermux_onnxruntime.runtime import ort
from infermux_onnxruntime.survey import CacheTensor

Array = NDArray[Any]
_SMALLEST_GROWTH = 128


def capacity_for(needed: int, max_tokens: int) -> int:
    # Attention's scratch memory grows with the capacity, so that follows the need.
    return min(max_tokens, needed + max(_SMALLEST_GROWTH, needed // 4))


class OnnxCache(Cache):
    def __init__(
        self,
        session: ort.InferenceSession,
        provider: Provider,
        tensors: Sequence[CacheTensor],
        max_tokens: int,
    ) -> None:
        self.length = 0
        self._session = session
        self._provider = provider
        self._tensors = tensors
        self._max_tokens = max_tokens
        self._buffers: list[Array] = [np.zeros((1, t.heads, 0, t.head_size), t.dtype) for t in tensors]

    @abstractmethod
    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        """The logits of `count` more tokens."""

    def truncate(self, length: int) -> int:
        self.length = length
        return length

    def close(self) -> None:
        self._buffers = []

    def _run_bound(self, binding: ort.IOBinding, feeds: Mapping[str, Array], count: int) -> Array:
        """`binding` holds the cache, and has the logits as its first output."""
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        self._session.run_with_iobinding(binding)
        self.length += count
        logits: Array = binding.get_outputs_as_ortvaluevector()[0].numpy()
        return logits


class InPlaceCache(OnnxCache):
    """Past and present are bound to one buffer, so a step copies nothing."""

    _binding: Any = None

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        if self.length + count > self._buffers[0].shape[2]:
            self._reallocate(self.length + count)
        return self._run_bound(self._binding, feeds, count)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._reallocate(self.length)
        return twin

    def close(self) -> None:
        super().close()
        self._binding = None

    def _reallocate(self, needed: int) -> None:
        capacity = capacity_for(needed, self._max_tokens)
        self._binding = self._session.io_binding()
        self._binding.bind_output("logits")
        self._buffers = list(self._buffers)
        for index, tensor in enumerate(self._tensors):
            buffer = np.zeros((1, tensor.heads, capacity, tensor.head_size), tensor.dtype)
            buffer[:, :, : self.length] = self._buffers[index][:, :, : self.length]
            self._buffers[index] = buffer
            value = ort.OrtValue.ortvalue_from_numpy(buffer)
            self._binding.bind_ortvalue_input(tensor.past, value)
            self._binding.bind_ortvalue_output(tensor.present, value)


class ConcatenatingCache(OnnxCache):
    """Each step gives new tensors and leaves the old ones alone, so forks can share them."""

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        pasts = {
            tensor.past: np.ascontiguousarray(buffer[:, :, : self.length])
            for tensor, buffer in zip(self._tensors, self._buffers, strict=True)
        }
        logits: Array
        logits, *self._buffers = self._session.run(
            ["logits", *(t.present for t in self._tensors)], {**feeds, **pasts}
        )
        self.length += count
        return logits

    def fork(self) -> Self:
        return copy.copy(self)
