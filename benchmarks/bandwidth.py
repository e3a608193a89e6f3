"""How fast memory can be read, which bounds decoding: each token reads every weight once."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import Trial
from safetensors import safe_open

_BYTES = 1 << 29  # Several times the largest CPU caches.
_PASSES = 4


def on_memory(threads: int) -> Trial:
    parts = [np.ones(_BYTES // threads // 8, np.int64) for _ in range(threads)]
    pool = ThreadPoolExecutor(threads)

    def one_pass() -> float:
        started = time.perf_counter()
        list(pool.map(np.max, parts))  # Vectorised, and outside the GIL.
        return time.perf_counter() - started

    return lambda: {"bytes_a_second": _BYTES / min(one_pass() for _ in range(_PASSES))}


def count_parameters(checkpoint: Path) -> int:
    total = 0
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            total += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    return total
