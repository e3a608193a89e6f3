"""Compares long lists of tokens at the speed of C."""

from collections.abc import Sequence

_BLOCK = 256


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items both start with."""
    length = min(len(a), len(b))
    for start in range(0, length, _BLOCK):
        end = min(start + _BLOCK, length)
        if a[start:end] != b[start:end]:
            return next((at for at in range(start, end) if a[at] != b[at]), end)
    return length
