"""The paged KV cache: blocks of tokens in one tensor a layer, shared by forks until one of them writes."""

from collections.abc import Sequence
from math import prod
from typing import Self

import attrs

from infermux.plugin import Cache
from infermux_openvino.runtime import ov

#: Tokens a block, on the CPU.
BLOCK_SIZE = 32
_FIRST_BLOCKS = 16


class BlockPool:
    def __init__(self, request: ov.InferRequest, ports: Sequence[ov.ConstOutput]) -> None:
        self._request = request
        self._ports = ports
        self._shapes = [[d.get_length() for d in list(port.get_partial_shape())[1:]] for port in ports]
        self._tensors: list[ov.Tensor] = []
        self._users: list[int] = []
        self._free: list[int] = []
        block_bytes = sum(
            prod(s) * p.get_element_type().size for p, s in zip(ports, self._shapes, strict=True)
        )
        self.bytes_per_token = block_bytes // BLOCK_SIZE

    def extend(self, cache: "PagedCache", count: int) -> None:
        """Make `cache` the only user of blocks for its next `count` tokens."""
        blocks = cache.blocks
        if cache.length % BLOCK_SIZE and self._users[blocks[-1]] > 1:
            (own,) = self._allocate(1)
            for tensor in self._tensors:
                tensor.data[own] = tensor.data[blocks[-1]]
            self.release(blocks[-1:])
            blocks[-1] = own
        blocks += self._allocate(_blocks_for(cache.length + count) - len(blocks))

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)

    def close(self) -> None:
        self._tensors.clear()
        del self._request, self._ports

    def _allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            self._grow(max(count - len(self._free), len(self._users) // 2, _FIRST_BLOCKS))
        blocks = [self._free.pop() for _ in range(count)]
        self.share(blocks)
        return blocks

    def _grow(self, extra: int) -> None:
        size = len(self._users)
        for index, (port, shape) in enumerate(zip(self._ports, self._shapes, strict=True)):
            tensor = ov.Tensor(port.get_element_type(), [size + extra, *shape])
            tensor.data[size:] = 0
            if size:
                tensor.data[:size] = self._tensors[index].data[:size]
            self._tensors[index : index + 1] = [tensor]
            self._request.set_tensor(port, tensor)
        self._users += [0] * extra
        self._free[:0] = reversed(range(size, size + extra))


@attrs.define(eq=False)
class PagedCache(Cache):
    pool: BlockPool
    blocks: list[int] = attrs.Factory(list)
    length: int = 0

    def fork(self) -> Self:
        self.pool.share(self.blocks)
        return attrs.evolve(self, blocks=list(self.blocks))

    def truncate(self, length: int) -> int:
        self.pool.release(self.blocks[_blocks_for(length) :])
        del self.blocks[_blocks_for(length) :]
        self.length = length
        return length

    def close(self) -> None:
        self.truncate(0)


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
