"""The memory between an encoder's kernels. All layers write into the same few buffers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm

from infermux.plugin import Floats
from infermux_mlc.format.program import Node

_ALIGNMENT = 64


class Result(NamedTuple):
    #: `[rows, width]`, and the same memory as `[1, rows, width]` for a kernel.
    array: Floats
    tensor: Any


class Scratch:
    def __init__(self, nodes: Sequence[Node]) -> None:
        last_readers = {source: number for number, node in enumerate(nodes) for source in node.inputs}
        self._widths: list[int] = []
        #: Each node's buffer.
        self._places: list[int] = []
        free: list[int] = []
        for number, node in enumerate(nodes):
            # The latest to be freed is the likeliest to be in the CPU's cache.
            place = next((x for x in reversed(free) if self._widths[x] == node.width), len(self._widths))
            if place in free:
                free.remove(place)
            else:
                self._widths.append(node.width)
            self._places.append(place)
            free += [self._places[x] for x in dict.fromkeys(node.inputs) if last_readers[x] == number]
        self._rows = 0
        self._buffers: list[Floats] = []

    def for_rows(self, rows: int) -> list[Result]:
        """Where each node writes. The buffers grow to the largest batch."""
        if rows > self._rows:
            self._rows, self._buffers = rows, [_aligned(rows, width) for width in self._widths]
        results = [Result(x[:rows], tvm.runtime.from_dlpack(x[None, :rows])) for x in self._buffers]
        return [results[place] for place in self._places]


def _aligned(rows: int, width: int) -> Floats:
    size = 4 * rows * width
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(np.float32).reshape(rows, width)
