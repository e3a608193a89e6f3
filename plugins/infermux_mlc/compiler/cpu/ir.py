"""A small vocabulary over TVM's IR builder, so that kernels are plain Python that unrolls itself."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

#: A scalar or vector expression of TVM's, or a Python number.
Expr = Any
PrimFunc = Any
P = ParamSpec("P")

# Waking the other threads costs more than this many rows of light work.
_SERIAL_ROWS = 8


def kernel(write: Callable[P, None]) -> Callable[P, PrimFunc]:
    """Makes a function out of the statements that `write` emits."""

    @functools.wraps(write)
    def build(*args: P.args, **kwargs: P.kwargs) -> PrimFunc:
        with IRBuilder() as builder, tir.prim_func(is_private=True, s_tir=True):
            tir.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
            write(*args, **kwargs)
        return builder.get()

    return build


class Array:
    """Memory addressed by a flat index."""

    def __init__(self, buffer: Any, rank: int = 1) -> None:
        self._buffer = buffer
        self._leading = [index(0)] * (rank - 1)  # The shape only serves TVM's check of the arguments.

    def load(self, at: Expr = 0, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self._buffer, [*self._leading, _span(at, lanes)])

    def store(self, at: Expr, value: Expr) -> None:
        tir.buffer_store(self._buffer, value, [*self._leading, _span(at, lanes_of(value))])

    def prefetch(self, at: Expr, bytes_ahead: int = 0, *, cache_level: int = 1) -> None:
        address = tir.handle_add_byte_offset(tir.address_of(self.load(at)), bytes_ahead)
        for_reading, locality, is_data = (tirx.const(flag, "int32") for flag in (0, 4 - cache_level, 1))
        tir.evaluate(
            tir.call_llvm_intrin("void", "llvm.prefetch.p0", address, for_reading, locality, is_data)
        )


class Register:
    """A variable, which LLVM keeps out of memory."""

    def __init__(self, initial: Expr) -> None:
        self._buffer = _on_stack(1, _dtype(initial))  # One whole vector: LLVM may take an array apart.
        self.set(initial)

    def get(self) -> Expr:
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        tir.buffer_store(self._buffer, value, [0])

    def add(self, value: Expr) -> None:
        self.set(self.get() + value)


def size(name: str) -> Expr:
    """A dimension that the arguments decide."""
    return tirx.Var(name, "int64")


def tensor(shape: Sequence[Expr], dtype: str = "float32", *, is_view: bool = False) -> Array:
    """The next argument. The KV cache passes its tables as views, which start at an offset."""
    offset = size("offset") if is_view else index(0)
    shape = [index(extent) for extent in shape]
    handle = tir.arg("tensor", tir.handle())
    # Token ids and positions are NumPy's memory, unaligned and uncopied.
    align = 4 if dtype == "int32" else -1
    return Array(
        tir.match_buffer(handle, shape, dtype, elem_offset=offset, align=align, layout=None), len(shape)
    )


def scalar(dtype: str) -> Expr:
    """The next argument."""
    return tir.arg("scalar", tirx.Var("scalar", dtype))


def local(count: int, dtype: str = "float32") -> Array:
    return Array(_on_stack(count, dtype))


def workspace(count: Expr, dtype: str = "float32") -> Array:
    return Array(tir.alloc_buffer([index(count)], dtype, layout=None))


def loop(stop: Expr) -> Any:
    return tir.serial(index(0), index(stop))


def parallel(stop: Expr) -> Any:
    return tir.parallel(index(0), index(stop))


def repeat_while(condition: Expr) -> Any:
    return tir.While(condition)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with tir.If(condition), tir.Then():
        yield


def each_row(rows: Expr, body: Callable[[Expr], None]) -> None:
    with when(rows <= _SERIAL_ROWS), loop(rows) as row:
        body(row)
    with when(rows > _SERIAL_ROWS), parallel(rows) as row:
        body(row)


@contextmanager
def vectors(width: int, most: int = 16) -> Iterator[tuple[Expr, int]]:
    """Covers `width` values, and gives where each vector starts, and its lanes."""
    lanes = math.gcd(width, most)
    with loop(width // lanes) as step:
        yield step * lanes, lanes


def copy(source: Array, start: Expr, target: Array, target_start: Expr, count: int) -> None:
    with vectors(count) as (at, lanes):
        target.store(target_start + at, source.load(start + at, lanes))


def let(value: Expr) -> Expr:
    """Computed once, here. TVM's own binding takes no vectors, and its passes spend seconds analysing it."""
    return Register(value).get()


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else cast(value, "int64")


def count_of(total: Expr, each: int) -> Expr:
    """How many pieces cover `total`, which is not negative."""
    return tirx.truncdiv(total + (each - 1), index(each))


def scalar_type(value: Expr) -> str:
    return _dtype(value).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(_dtype(value).partition("x")[2] or 1)


def cast(value: Expr, dtype: str) -> Expr:
    wanted = vector_type(dtype, lanes_of(value))
    return value if _dtype(value) == wanted else tirx.Cast(wanted, value)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    value = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def pick(vector: Expr, lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle([vector], list(lanes))


def reduce(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while (lanes := lanes_of(vector)) > 1:
        vector = let(vector)
        vector = combine(pick(vector, range(lanes // 2)), pick(vector, range(lanes // 2, lanes)))
    return let(vector)


def nearest_integer(value: Expr) -> Expr:
    """For values within ±2²²: adding 1.5 * 2²³ leaves the rounded value in the low bits."""
    lanes = lanes_of(value)
    bits = tirx.reinterpret(vector_type("int32", lanes), value + splat(1.5 * 2**23, lanes))
    return bits - splat(0x4B400000, lanes, "int32")


def exp(x: Expr) -> Expr:
    """Cephes' polynomial, good to float32's last digit or two. LLVM's own calls libm for each lane."""
    lanes = lanes_of(x)
    x = let(tirx.min(splat(87.0, lanes), tirx.max(splat(-87.0, lanes), x)))
    power = let(nearest_integer(x * splat(math.log2(math.e), lanes)))
    whole = let(cast(power, "float32"))
    rest = let(x - whole * splat(0.693359375, lanes) + whole * splat(2.12194440e-4, lanes))
    series = splat(1.9875691500e-4, lanes)
    for term in (1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 1.6666665459e-1, 0.5, 1.0, 1.0):
        series = series * rest + splat(term, lanes)
    exponent = (power + splat(127, lanes, "int32")) << splat(23, lanes, "int32")
    return let(series * tirx.reinterpret(vector_type("float32", lanes), exponent))


def _on_stack(count: int, dtype: str) -> Any:
    return tir.alloc_buffer(
        [count], dtype, scope="local", layout=None, annotations={"disable_lower_builtin": True}
    )


def _span(at: Expr, lanes: int) -> Expr:
    return index(at) if lanes == 1 else tirx.Ramp(index(at), index(1), lanes)


def _dtype(value: Expr) -> str:
    return str(value.ty.dtype)
