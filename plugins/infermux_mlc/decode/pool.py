"""TVM's paged KV cache, in which forks share their full pages."""

import functools
import itertools
import operator
from collections.abc import Sequence

import tvm
from tvm_ffi import Shape

from infermux.plugin import Cache, CacheFullError, Step
from infermux_mlc.decode.library import Library
from infermux_mlc.decode.parameters import Parameters
from infermux_mlc.devices.discovery import turn_on
from infermux_mlc.format.program import PAGE

_NUMBER = operator.attrgetter("number")


class PagePool:
    """Its size is fixed when it is made. TVM changes its state before it finds itself full, so ask first."""

    def __init__(self, library: Library, *, tokens: int, sequences: int, step_tokens: int) -> None:
        sizes = (sequences, tokens, step_tokens, PAGE, 0)  # 0: no sliding window.
        self._device = library.device
        with turn_on(self._device):
            self.state = library.machine["create_tir_paged_kv_cache"](*map(shape, sizes))
        self._tokens = tokens
        self._numbers = itertools.count()
        self._add, self._remove, self._fork, self._pop, self._begin, self._end = (
            tvm.get_global_func(f"vm.builtin.kv_state_{name}")
            for name in (
                "add_sequence",
                "remove_sequence",
                "fork_sequence",
                "popn",
                "begin_forward",
                "end_forward",
            )
        )
        self._free_pages = tvm.get_global_func("vm.builtin.attention_kv_cache_get_num_available_pages")
        self._pages = self._free_pages(self.state)

    def add(self, parameters: Parameters) -> "PagedCache":
        cache = PagedCache(self, next(self._numbers), 0, parameters)
        self._add(self.state, cache.number)
        return cache

    def fork(self, parent: "PagedCache") -> "PagedCache":
        self._require(1 if parent.length % PAGE else 0, self._free_pages(self.state))
        child = PagedCache(self, next(self._numbers), parent.length, parent.parameters)
        with turn_on(self._device):
            self._fork(self.state, parent.number, child.number, -1)
        return child

    def truncate(self, cache: "PagedCache", length: int) -> int:
        if length < cache.length:
            if not self._free_pages(self.state):  # Cutting inside a shared page would copy it.
                length -= length % PAGE
            with turn_on(self._device):
                self._pop(self.state, cache.number, cache.length - length)
            cache.length = length
        return cache.length

    def remove(self, cache: "PagedCache") -> None:
        self._remove(self.state, cache.number)

    def require_room(self, steps: Sequence[Step["PagedCache"]]) -> None:
        after = sum(_pages(step.cache.length + len(step.tokens)) for step in steps)
        self._require(after - sum(_pages(step.cache.length) for step in steps), self._free_pages(self.state))
        # A call's page table lists a shared page once for each sequence, and is only as long as the pool.
        self._require(after, self._pages)

    def begin_forward(self, caches: Sequence["PagedCache"], counts: Sequence[int]) -> None:
        self._begin(self.state, shape(*map(_NUMBER, caches)), shape(*counts))
        for index, cache in enumerate(caches):
            cache.length += counts[index]

    def end_forward(self) -> None:
        self._end(self.state)

    def close(self) -> None:
        del self.state

    def _require(self, pages: int, available: int) -> None:
        if pages > available:
            raise CacheFullError(
                f"The KV cache of mlc is full: it holds {self._tokens} tokens for all sessions. "
                "Close some sessions, or raise kv_cache_bytes."
            )


class PagedCache(Cache):
    def __init__(self, pool: PagePool, number: int, length: int, parameters: Parameters) -> None:
        self._pool = pool
        self.number = number
        self.length = length
        self.parameters = parameters

    def fork(self) -> "PagedCache":
        return self._pool.fork(self)

    def truncate(self, length: int) -> int:
        return self._pool.truncate(self, length)

    def close(self) -> None:
        self._pool.remove(self)
        del self.parameters  # A closed cache must not keep the weights alive.


@functools.lru_cache(maxsize=64)
def shape(*extents: int) -> Shape:
    """Making one is slow, and step after step takes the same."""
    return Shape(extents)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
