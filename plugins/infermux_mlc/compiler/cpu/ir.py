"""A small vocabulary over TVM's IR builder, so that kernels are plain Python that unrolls itself."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as tir

#: A scalar or vector expression of TVM's, or a Python number.
Expr = Any


class Array:
    """Memory addressed by a flat index."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def load(self, at: Expr = 0, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self._buffer, [_span(at, lanes)])

    def store(self, at: Expr, value: Expr) -> None:
        tir.buffer_store(self._buffer, value, [_span(at, lanes_of(value))])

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


def pointer_to(dtype: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")


def memory(address: Expr, dtype: str = "float32") -> Array:
    pointer = pointer_to(dtype)
    data = tir.Bind(tirx.reinterpret(pointer, index(address)), pointer)
    return Array(tir.decl_buffer([index(1 << 40)], dtype, data=data, layout=None))


def local(count: int, dtype: str = "float32") -> Array:
    return Array(_on_stack(count, dtype))


def loop(stop: Expr) -> Any:
    return tir.serial(index(0), index(stop))


def repeat_while(condition: Expr) -> Any:
    return tir.While(condition)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with tir.If(condition), tir.Then():
        yield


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
    return tirx.const(int(value), "int64") if isinstance(value, int) else cast(value, "int64")


def count_of(total: Expr, each: int) -> Expr:
    """How many pieces cover `total`, which is not negative."""
    return tirx.truncdiv(total + (each - 1), index(each))


def split(number: Expr, each: Expr) -> tuple[Expr, Expr]:
    """`divmod`, for numbers that are not negative."""
    return let(tirx.truncdiv(index(number), index(each))), let(tirx.truncmod(index(number), index(each)))


def smaller(a: Expr, b: Expr) -> Expr:
    return let(tirx.min(index(a), index(b)))


def larger(a: Expr, b: Expr) -> Expr:
    return let(tirx.max(index(a), index(b)))


def bits_as(value: Expr, dtype: str) -> Expr:
    """The same bits, in as many lanes of `dtype` as they fill."""
    lanes = lanes_of(value) * tvm.DataType(scalar_type(value)).bits // tvm.DataType(dtype).bits
    return tirx.reinterpret(vector_type(dtype, lanes), value)


def intrinsic(name: str, dtype: str, lanes: int, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *arguments)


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


def partners(vector: Expr, distance: int) -> Expr:
    """Each lane swapped with the one whose number differs in the bit `distance`."""
    return pick(vector, [lane ^ distance for lane in range(lanes_of(vector))])


def constants(values: Sequence[float], dtype: str) -> Expr:
    return tirx.Shuffle([tirx.const(value, dtype) for value in values], list(range(len(values))))


def sum_of(values: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, values)


def total(vector: Expr) -> Expr:
    return reduce(vector, operator.add)


def any_of(flags: Expr) -> Expr:
    return intrinsic("vector.reduce.or", "bool", 1, flags)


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
