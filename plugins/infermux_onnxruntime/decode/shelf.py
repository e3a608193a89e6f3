"""Host memory for the keys and values of one sequence, or of several that take their steps together."""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from infermux_onnxruntime.decode.interface import CacheTensor

# What Python has no constant for.
_UNNAMED_ADVICE = {"MADV_POPULATE_WRITE": 23} if sys.platform == "linux" else {}
_MOST_SPARE_BYTES = 64 << 20


class Shelf:
    """Attention takes a batch as one `[slots, heads, capacity, head size]` tensor.

    Pages that no token has touched take no memory, so a short sequence beside a long one wastes none.
    """

    def __init__(
        self, tensors: Sequence[CacheTensor], slots: int, capacity: int, *, huge: bool = False
    ) -> None:
        """Attention reads `huge` pages faster, but they fill in unused room, and are slow to come by."""
        self.slots = slots
        self.capacity = capacity
        sizes = [slots * capacity * tensor.bytes_per_token for tensor in tensors]
        self._offsets = np.cumsum([0, *(size + -size % mmap.PAGESIZE for size in sizes)]).tolist()
        self._memory = mmap.mmap(-1, self._offsets[-1], access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE", 0, self._offsets[-1])
        self.arrays = [
            np.ndarray((slots, tensor.heads, capacity, tensor.head_size), tensor.dtype, self._memory, offset)
            for tensor, offset in zip(tensors, self._offsets, strict=False)
        ]

    def copy(self, slot: int, length: int, target: "Shelf", target_slot: int, *, keep: bool) -> None:
        """Unless it is kept, the original goes tensor by tensor, so that memory never holds both."""
        for index, (source, into) in enumerate(zip(self.arrays, target.arrays, strict=True)):
            target._populate(index, target_slot, length)
            into[target_slot, :, :length] = source[slot, :, :length]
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

    def __init__(self, tensors: Sequence[CacheTensor]) -> None:
        self._tensors = tensors
        self._most_spare_tokens = _MOST_SPARE_BYTES // sum(tensor.bytes_per_token for tensor in tensors)
        self._spare: Shelf | None = None

    def for_prompt(self, capacity: int) -> Shelf:
        spare, self._spare = self._spare, None
        if spare and capacity <= spare.capacity <= 2 * capacity:
            return spare
        return Shelf(self._tensors, 1, capacity, huge=True)

    def for_copies(self, slots: int, capacity: int) -> Shelf:
        return Shelf(self._tensors, slots, capacity)

    def give_back(self, shelf: Shelf) -> None:
        if shelf.slots == 1 and shelf.capacity <= self._most_spare_tokens:
            self._spare = shelf
