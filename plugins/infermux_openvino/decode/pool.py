"""Blocks of one tensor a layer, which sequences share until one of them writes."""

from collections import deque
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from infermux_openvino.decode.blocks import BlockMemory
from infermux_openvino.runtime import ov


class BlockPool:
    def __init__(
        self, request: ov.InferRequest, ports: Mapping[str, ov.ConstOutput], memory: BlockMemory
    ) -> None:
        self._request = request
        self._memory = memory
        self._types = {name: port.get_element_type() for name, port in ports.items()}
        self._shapes = {name: block_shape(port) for name, port in ports.items()}
        self._tensors: dict[str, Any] = {}
        self._users: list[int] = []
        self._free: list[int] = []
        self._released: deque[int] = deque()
        self.block_bytes = sum(prod(shape) * self._types[name].size for name, shape in self._shapes.items())
        #: How many blocks it makes room for when it first needs one.
        self.first_blocks = 1

    def allocate(self, count: int) -> list[int]:
        self._collect()
        if count > len(self._free):
            self._grow(max(count - len(self._free), len(self._users) // 2, self.first_blocks))
        blocks = [self._free.pop() for _ in range(count)]
        self.share(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Any thread may call this, since a snapshot is freed by the one that drops it."""
        self._released.extend(blocks)

    def is_shared(self, block: int) -> bool:
        self._collect()
        return self._users[block] > 1

    def copy(self, source: int, target: int) -> None:
        for tensor in self._tensors.values():
            self._memory.copy(tensor, source, tensor, target, 1)

    def clear(self, block: int) -> None:
        for tensor in self._tensors.values():
            self._memory.clear(tensor, block)

    def close(self) -> None:
        self._tensors.clear()
        del self._request, self._memory

    def _collect(self) -> None:
        while self._released:
            block = self._released.popleft()
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)

    def _grow(self, extra: int) -> None:
        size = len(self._users)
        for name, shape in self._shapes.items():
            tensor = self._memory.allocate(self._types[name], [size + extra, *shape])
            if size:
                self._memory.copy(self._tensors[name], 0, tensor, 0, size)
            self._tensors[name] = tensor
            self._request.set_tensor(name, tensor)  # A remote tensor can be set only by name.
        self._users += [0] * extra
        self._free[:0] = reversed(range(size, size + extra))


def block_shape(port: ov.ConstOutput) -> list[int]:
    return [size.get_length() for size in list(port.get_partial_shape())[1:]]
