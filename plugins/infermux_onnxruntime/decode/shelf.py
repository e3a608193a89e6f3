"""Host memory for the keys, values and states of one sequence, or of several that step together."""

import mmap
import sys
from contextlib import suppress
from math import prod

import numpy as np

from infermux_onnxruntime.decode.feeds import Array
from infermux_onnxruntime.decode.interface import Interface

# What Python has no constant for.
_UNNAMED_ADVICE = {"MADV_POPULATE_WRITE": 23} if sys.platform == "linux" else {}
_MOST_SPARE_BYTES = 64 << 20
#: A ring keeps the first number of tokens before its window, to rewind by, and has room for the second more.
SPARE_TOKENS, STEP_TOKENS = 64, 256


class Shelf:
    """Attention takes a batch as one `[slots, heads, capacity, head size]` tensor. So do recurrent layers.

    Pages that no token has touched take no memory, so a short sequence beside a long one wastes none.
    """

    def __init__(
        self, interface: Interface, slots: int, capacity: int, step_tokens: int, *, huge: bool = False
    ) -> None:
        """Attention reads `huge` pages faster, but they fill in unused room, and are slow to come by."""
        self.slots = slots
        self.capacity = capacity = max(capacity, interface.least_capacity)
        #: The longest step that the rings have room for.
        self.step_tokens = max(step_tokens, STEP_TOKENS) if interface.window else sys.maxsize
        self.ring_capacity = min(capacity, interface.window + SPARE_TOKENS + self.step_tokens)
        self._cache = interface.cache
        layouts: list[tuple[tuple[int, ...], str]] = [
            ((slots, t.heads, self.ring_capacity if t.window else capacity, t.head_size), t.dtype)
            for t in interface.cache
        ]
        layouts += [((slots, *state.shape), state.dtype) for state in interface.states]
        sizes = [prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts]
        self._offsets = np.cumsum([0, *(size + -size % mmap.PAGESIZE for size in sizes)]).tolist()
        self._memory = mmap.mmap(-1, self._offsets[-1], access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE", 0, self._offsets[-1])
        #: The keys and values, and then the states.
        self.arrays: list[Array] = [
            np.ndarray(*layout, self._memory, offset)
            for layout, offset in zip(layouts, self._offsets, strict=False)
        ]
        self.rings = [array for array, tensor in zip(self.arrays, self._cache, strict=False) if tensor.window]
        self.states = self.arrays[len(self._cache) :]

    def copy(
        self, slot: int, length: int, dropped: int, target: "Shelf", target_slot: int, *, keep: bool
    ) -> None:
        """Unless it is kept, the original goes tensor by tensor, so that memory never holds both."""
        for index, (source, into) in enumerate(zip(self.arrays, target.arrays, strict=True)):
            if index < len(self._cache):
                held = length - dropped if self._cache[index].window else length
                target._populate(index, target_slot, held)
                into[target_slot, :, :held] = source[slot, :, :held]
            else:
                into[target_slot] = source[slot]
            if not keep:
                self._discard(index, slot)

    def discard(self, slot: int) -> None:
        """Give the slot's pages back."""
        for index in range(len(self.arrays)):
            self._discard(index, slot)

    def _populate(self, index: int, slot: int, length: int) -> None:
        """One call a head costs less than a fault for each page."""
        slot_stride, head_stride, token_stride, _ = self.arrays[index].strides
        for head in range(self.arrays[index].shape[1]):
            start = self._offsets[index] + slot * slot_stride + head * head_stride
            self._advise("MADV_POPULATE_WRITE", start - start % mmap.PAGESIZE, start + length * token_stride)

    def _discard(self, index: int, slot: int) -> None:
        size = self.arrays[index][slot].nbytes
        start = self._offsets[index] + slot * size
        end = start + size
        # Only whole pages: the neighbours share the first and the last.
        self._advise("MADV_DONTNEED", start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)

    def _advise(self, advice: str, start: int, end: int) -> None:
        if start < end and (code := getattr(mmap, advice, _UNNAMED_ADVICE.get(advice))) is not None:
            with suppress(OSError):  # An older kernel.
                self._memory.madvise(code, start, end - start)


class Shelves:
    """Makes a decoder's shelves. It keeps a small one for the next sequence, since new pages take time."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._spare: Shelf | None = None

    def for_prompt(self, capacity: int, step_tokens: int) -> Shelf:
        spare, self._spare = self._spare, None
        if spare and capacity <= spare.capacity <= 2 * capacity and step_tokens <= spare.step_tokens:
            return spare
        return Shelf(self._interface, 1, capacity, step_tokens, huge=True)

    def for_copies(self, slots: int, capacity: int, step_tokens: int = 1) -> Shelf:
        return Shelf(self._interface, slots, capacity, step_tokens)

    def give_back(self, shelf: Shelf) -> None:
        if shelf.slots == 1 and sum(array.nbytes for array in shelf.arrays) <= _MOST_SPARE_BYTES:
            self._spare = shelf
