"""The time and the memory that one render of a chat template may take."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from typing import Any, TypeVar

from infermux.contract.errors import InputError

T = TypeVar("T")

#: Some real templates take time in the square of the messages, so a long chat gets more.
BASE_SECONDS, MESSAGES_A_SECOND, MAX_SECONDS = 3, 150, 15
#: No value, and no prompt, may be larger than this plus `GROWTH` times what the template was given.
BASE_SIZE, GROWTH = 1 << 20, 8
_ITEM_SIZE = 8  # A reference, in bytes.
_MOST_BITS = 1 << 14
_LARGE = 1 << 12
_LARGEST_VALUES_AT_ONCE = 8
_CONTAINERS = (list, tuple, set, frozenset, MappingView)


class TemplateLimitError(InputError):
    """Unlike a template's refusal, this is no reason to try the chat in another shape."""


class Budget:
    def __init__(self, given: object, messages: int) -> None:
        self._seconds = min(BASE_SECONDS + messages // MESSAGES_A_SECOND, MAX_SECONDS)
        self.limit = 1 << 28
        self.limit = BASE_SIZE + GROWTH * self.size_of(given)
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds
        self._written = self._held_size = 0
        self._held: dict[int, tuple[object, int]] = {}

    def tick(self) -> None:
        # Only CPU time counts, so that a busy machine refuses nothing. The wall clock is cheaper to read.
        if time.monotonic() > self._next_look:
            if (left := self._cpu_deadline - time.thread_time()) <= 0:
                raise TemplateLimitError(
                    f"The chat template took more than {self._seconds} seconds. Shorten the chat, or set a "
                    "chat_template that ends."
                )
            self._next_look = time.monotonic() + left

    def require(self, size: int) -> None:
        self.tick()
        if size > self.limit:
            raise TemplateLimitError(
                f"The chat template builds more than the {self.limit:,} characters that it may for this "
                "chat. Set another chat_template."
            )

    def require_bits(self, count: int) -> None:
        if count > _MOST_BITS:
            raise TemplateLimitError(f"The chat template computes a number of over {_MOST_BITS:,} bits.")

    def size_of(self, value: object) -> int:
        """About the length of `value` as text. The count stops past the limit, so cycles end too."""
        if isinstance(value, str):
            return len(value)
        size, waiting = 0, [value]
        while waiting and size <= self.limit:
            item = waiting.pop()
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, _CONTAINERS):
                size += _ITEM_SIZE * len(item)
                waiting += item  # type: ignore[arg-type]
            elif isinstance(item, Mapping):
                size += _ITEM_SIZE * len(item)
                waiting += [*item, *item.values()]
            elif isinstance(item, int):
                size += item.bit_length() // 3
            elif isinstance(item, range):
                size += _ITEM_SIZE * len(item)
        return size

    def made(self, value: T) -> T:
        """Count a new value for as long as the template keeps it."""
        self.require(size := self.size_of(value))
        if size > _LARGE and id(value) not in self._held:
            self._held[id(value)] = value, size
            self._held_size += size
            if self._held_size > _LARGEST_VALUES_AT_ONCE * self.limit:
                self._forget_unused()
        return value

    def written(self, value: T) -> T:
        self._written += self.size_of(value)
        self.require(self._written // _LARGEST_VALUES_AT_ONCE)  # Nested macros write a text several times.
        return value

    def counted(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.tick()
            yield item

    def gathered(self, items: Iterable[T]) -> Iterator[T]:
        """`items`, which together are one value."""
        total = 0
        for item in items:
            total += _ITEM_SIZE + self.size_of(item)
            self.require(total)
            yield item

    def _forget_unused(self) -> None:
        # Two references are the entry's and the call's own.
        self._held = {key: entry for key, entry in self._held.items() if sys.getrefcount(entry[0]) > 2}
        self._held_size = sum(size for _, size in self._held.values())
        self.require(self._held_size // _LARGEST_VALUES_AT_ONCE)


#: Of the render that this thread is running.
current: ContextVar[Budget] = ContextVar("budget")


def largest_number(values: Iterable[Any]) -> int:
    return max((abs(value) for value in values if isinstance(value, int)), default=0)
