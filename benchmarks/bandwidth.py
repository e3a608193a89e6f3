"""How fast memory can be read, which bounds decoding: each token reads every weight once."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import Trial
from numpy.typing import NDArray
from safetensors import safe_open
from threadpoolctl import threadpool_limits

_BYTES = 1 << 29  # Several times the largest CPU caches.
_PASSES = 4
_ROW = 16384


def on_memory(threads: int) -> Trial:
    """The faster of one stream a thread, and of several: BLAS reads some rows of a matrix side by side."""
    parts = [np.ones((_BYTES // threads // 4 // _ROW, _ROW), np.float32) for _ in range(threads)]
    pool, ones = ThreadPoolExecutor(threads), np.ones(len(parts[0]), np.float32)
    threadpool_limits(1)
    # Both are vectorised, and run outside the GIL.
    ways = (lambda part: part.view(np.int64).max(), lambda part: ones @ part)

    def one_pass(read: Callable[[NDArray[np.float32]], object]) -> float:
        started = time.perf_counter()
        list(pool.map(read, parts))
        return time.perf_counter() - started

    return lambda: {"bytes_a_second": sum(x.nbytes for x in parts) / min(map(one_pass, ways * _PASSES))}


def count_parameters(checkpoint: Path) -> int:
    total = 0
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            total += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    return total
