"""The paged KV cache: blocks of tokens in one tensor a layer, shared by forks until one of them writes."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Self

import attrs

from infermux.plugin import Cache, CacheSpec
from infermux_openvino.decode.blocks import BlockMemory
from infermux_openvino.runtime import ov


class BlockPool:
    def __init__(
        self,
        request: ov.InferRequest,
        ports: Mapping[str, ov.ConstOutput],
        memory: BlockMemory,
        most_bytes: int,
    ) -> None:
        self._request = request
        self._memory = memory
        self._types = {name: port.get_element_type() for name, port in ports.items()}
        self._shapes = {
            name: [size.get_length() for size in list(port.get_partial_shape())[1:]]
            for name, port in ports.items()
        }
        self._tensors: dict[str, Any] = {}
        self._users: list[int] = []
        self._free: list[int] = []
        # A block of values is `[heads, tokens, head size]` on every device; keys are laid out in other ways.
        self._block_size: int = self._shapes["value_cache.0"][1]
        block_bytes = sum(prod(shape) * self._types[name].size for name, shape in self._shapes.items())
        self.bytes_per_token = block_bytes // self._block_size
        self._first_blocks = self.blocks_for(min(memory.first_tokens, most_bytes // self.bytes_per_token))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def extend(self, cache: "PagedCache", count: int) -> None:
        """Make `cache` the only user of blocks for its next `count` tokens."""
        blocks = cache.blocks
        if cache.length % self._block_size and self._users[blocks[-1]] > 1:
            (own,) = self._allocate(1)
            for tensor in self._tensors.values():
                self._memory.copy(tensor, blocks[-1], tensor, own, 1)
            self.release(blocks[-1:])
            blocks[-1] = own
        if cache.length + count > len(blocks) * self._block_size:
            blocks += self._allocate(self.blocks_for(cache.length + count) - len(blocks))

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
        del self._request, self._memory

    def _allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            self._grow(max(count - len(self._free), len(self._users) // 2, self._first_blocks))
        blocks = [self._free.pop() for _ in range(count)]
        self.share(blocks)
        return blocks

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


@attrs.define(eq=False)
class PagedCache(Cache):
    pool: BlockPool
    spec: CacheSpec
    blocks: list[int] = attrs.Factory(list)
    length: int = 0

    def fork(self) -> Self:
        self.pool.share(self.blocks)
        return attrs.evolve(self, blocks=list(self.blocks))

    def truncate(self, length: int) -> int:
        kept = self.pool.blocks_for(length)
        self.pool.release(self.blocks[kept:])
        del self.blocks[kept:]
        self.length = length
        return length

    def close(self) -> None:
        self.truncate(0)
