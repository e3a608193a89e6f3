"""Memory for the kernels, which take it by its address."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


def allocate(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    """Zeros, each on a cache line. They are one allocation, for which NumPy asks for huge pages."""
    starts = list(accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0))
    memory = np.zeros(starts[-1] + _CACHE_LINE, np.uint8)
    memory = memory[-address_of(memory) % _CACHE_LINE :]
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)
