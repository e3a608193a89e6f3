"""Prefetches memory as several streams at once, for the CPUs that read one stream well below their limit."""

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr

CACHE_LINE = 64
# Sixteen pages. On Ice Lake, decoding was 4% slower with 8 or 32.
_WINDOW_STREAMS, _WINDOW_BYTES = 16, 16 * 4096


def fetch_in_streams(region: Expr, size: int, streams: int, progress: Expr, lines: int) -> None:
    """Fetches all of a region as `progress` goes from 0 to `size`, taking a line from each part in turn.

    `lines` is how many one call fetches. It is at most `streams`, the number of parts, and both are powers
    of two.
    """
    depth, turn = _split(_split(ir.index(progress), lines * CACHE_LINE)[0], streams // lines)
    part = size // streams
    first = ir.memory(ir.let(region + turn * (lines * part) + depth * CACHE_LINE), "uint8")
    for line in range(lines):
        first.prefetch(0, line * part)  # Into the first level: with the second, streams gain nothing.


def fetch_next_window(address: Expr, lines: int) -> None:
    """For a loop that reads on through memory, and has come to `address`."""
    window, progress = _split(address, _WINDOW_BYTES)
    fetch_in_streams((window + 1) * _WINDOW_BYTES, _WINDOW_BYTES, _WINDOW_STREAMS, progress, lines)


def _split(number: Expr, power_of_two: int) -> tuple[Expr, Expr]:
    """`ir.split` would spend instructions on the sign, in the innermost loop."""
    return ir.let(number >> ir.index(power_of_two.bit_length() - 1)), number & ir.index(power_of_two - 1)
