"""The memory of the paged cache: tensors whose first axis counts blocks."""

import mmap
from collections.abc import Sequence
from math import prod
from typing import Any, Protocol

import numpy as np

from infermux.plugin import Device
from infermux_openvino.devices.discovery import find_devices
from infermux_openvino.runtime import ov, shared_core


class BlockMemory(Protocol):
    #: How many tokens a pool makes room for at first.
    first_tokens: int

    def allocate(self, element_type: ov.Type, shape: Sequence[int]) -> Any: ...

    def copy(self, source: Any, start: int, target: Any, target_start: int, count: int) -> None:
        """Copy `count` blocks."""

    def clear(self, tensor: Any, block: int) -> None: ...


def block_memory(device: Device) -> BlockMemory:
    if device.kind == "cpu":
        return HostMemory()
    return RemoteMemory(shared_core().get_default_context(find_devices()[device]))


class HostMemory:
    """Zero pages that take no memory until they are written, so a pool starts large and is seldom copied."""

    first_tokens = 16384

    def allocate(self, element_type: ov.Type, shape: Sequence[int]) -> ov.Tensor:
        pages = mmap.mmap(-1, prod(shape) * element_type.size)
        return ov.Tensor(np.frombuffer(pages, np.uint8), ov.Shape(shape), element_type)

    def copy(self, source: ov.Tensor, start: int, target: ov.Tensor, target_start: int, count: int) -> None:
        target.data[target_start : target_start + count] = source.data[start : start + count]

    def clear(self, tensor: ov.Tensor, block: int) -> None:
        tensor.data[block] = 0


class RemoteMemory:
    """A GPU's. Host tensors would be copied to it at every step."""

    first_tokens = 256

    def __init__(self, context: ov.RemoteContext) -> None:
        self._context = context

    def allocate(self, element_type: ov.Type, shape: Sequence[int]) -> ov.RemoteTensor:
        return self._context.create_tensor(element_type, ov.Shape(shape), {})

    def copy(
        self, source: ov.RemoteTensor, start: int, target: ov.RemoteTensor, target_start: int, count: int
    ) -> None:
        _view(target, target_start, count).copy_from(_view(source, start, count))

    def clear(self, tensor: ov.RemoteTensor, block: int) -> None:
        zeros = ov.Tensor(tensor.get_element_type(), [1, *list(tensor.get_shape())[1:]])
        zeros.data[:] = 0
        _view(tensor, block, 1).copy_from(zeros)


def _view(tensor: ov.RemoteTensor, start: int, count: int) -> ov.RemoteTensor:
    block = list(tensor.get_shape())[1:]
    begin, end = [start, *[0] * len(block)], [start + count, *block]
    return ov.RemoteTensor(tensor, ov.Coordinate(begin), ov.Coordinate(end))
