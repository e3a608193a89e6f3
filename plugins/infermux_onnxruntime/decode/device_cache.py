"""The same two caches in a GPU's memory. Python copies only whole tensors there, so the host resizes them."""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np

from infermux_onnxruntime.decode.binding import Binding
from infermux_onnxruntime.decode.cache import OnnxCache, capacity_for
from infermux_onnxruntime.decode.feeds import Array
from infermux_onnxruntime.runtime import ort


class DeviceCache(OnnxCache):
    _values: list[ort.OrtValue]
    #: The tokens that each of `_values` has room for.
    _capacity = 0

    def close(self) -> None:
        with self._provider.lock:
            self._values = []

    def _resize(self, capacity: int) -> None:
        """Move the tokens into new tensors, one at a time."""
        self._values = list(self._values) if self.length else []
        for index, tensor in enumerate(self._tensors):
            buffer = np.zeros((1, tensor.heads, capacity, tensor.head_size), tensor.dtype)
            if self.length:
                reader = self._session.io_binding()
                reader.bind_ortvalue_output(tensor.present, self._values[index])
                buffer[:, :, : self.length] = reader.copy_outputs_to_cpu()[0][:, :, : self.length]
            value = self._allocate(index, capacity)
            if capacity:
                value.update_inplace(buffer)
            self._values[index : index + 1] = [value]
        self._capacity = capacity

    def _allocate(self, index: int, capacity: int) -> ort.OrtValue:
        tensor = self._tensors[index]
        shape = (1, tensor.heads, capacity, tensor.head_size)
        return self._session.create_ortvalue_from_shape_and_type(shape, tensor.dtype, *self._memory)

    @property
    def _memory(self) -> tuple[str, int]:
        assert self._provider.memory
        return self._provider.memory

    def _bind_pasts(self) -> Binding:
        binding = Binding(self._session, self._adapter_feeds)
        for tensor, value in zip(self._tensors, self._values, strict=True):
            binding.io.bind_ortvalue_input(tensor.past, value)
        binding.io.synchronize_inputs()  # CUDA copies on another stream than it computes on.
        return binding


class InPlaceDeviceCache(DeviceCache):
    _binding: Binding | None = None

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        with self._provider.lock:
            if self.length + count > self._capacity:
                self._binding = None  # It would keep the old tensors alive.
                self._resize(capacity_for(self.length + count, self.spec.max_tokens))
                self._bind()
            assert self._binding
            self.length += count
            return self._binding.run(feeds)

    def fork(self) -> Self:
        twin = copy.copy(self)
        with self._provider.lock:
            twin._values = [self._allocate(index, self._capacity) for index in range(len(self._values))]
            for target, source in zip(twin._values, self._values, strict=True):
                target.update_inplace(source)
            twin._bind()
        return twin

    def close(self) -> None:
        with self._provider.lock:
            self._values, self._binding = [], None

    def _bind(self) -> None:
        self._binding = self._bind_pasts()
        for tensor, value in zip(self._tensors, self._values, strict=True):
            self._binding.io.bind_ortvalue_output(tensor.present, value)


class ConcatenatingDeviceCache(DeviceCache):
    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        with self._provider.lock:
            return self._run_unlocked(feeds, count)  # Its locals free device memory as it returns.

    def fork(self) -> Self:
        return copy.copy(self)

    def _run_unlocked(self, feeds: Mapping[str, Array], count: int) -> Array:
        if not self.length or self.length != self._capacity:
            self._resize(self.length)
        binding = self._bind_pasts()
        for tensor in self._tensors:
            binding.io.bind_output(tensor.present, *self._memory)
        logits = binding.run(feeds).copy()
        self.length += count
        self._values, self._capacity = binding.io.get_outputs()[1:], self.length
        return logits
