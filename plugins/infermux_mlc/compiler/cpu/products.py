"""The inner loops of a matrix product: one block of outputs, for a tile of rows."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.format.program import BLOCK, GROUP, INT8_ZERO, Format, Packing

_PREFETCH_BYTES = 4096
_INT16_MAX = 32767
# This many products of an int16 and a byte cannot overflow an int32.
_MOST_PRODUCTS = 256
# With VNNI, LLVM joins one of these and the addition after it into `vpdpwssd`.
_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


class Weights:
    """The kernel's next arguments: a matrix of any size. A column holds one input, or one word of them."""

    def __init__(self, kind: Format) -> None:
        packing = Packing(outputs=1, inputs=1, format=kind)
        self.bits, self.is_grouped = packing.bits, kind == "int4"
        self.column_inputs = 32 // self.bits if self.bits else 1
        self.blocks, self.columns, self._groups = ir.size("blocks"), ir.size("columns"), ir.size("groups")
        self._values, *self._scaling = (
            ir.tensor([self.blocks, self._groups if number else self.columns, BLOCK], part.dtype)
            for number, part in enumerate(packing.parts("cpu"))
        )
        self.width = self.columns * self.column_inputs

    def column(self, block: Expr, number: Expr) -> Expr:
        return self._fetch(self._values, (block * self.columns + number) * BLOCK, _PREFETCH_BYTES)

    def scaling(self, block: Expr, group: Expr) -> tuple[Expr, Expr]:
        """float32 scales and int32 zero points."""
        if not self.is_grouped:
            return self._scaling[0].load(block * BLOCK, BLOCK), ir.splat(INT8_ZERO, BLOCK, "int32")
        at = ir.let((block * self._groups + group) * BLOCK)
        scales, zeros = (self._fetch(part, at, _PREFETCH_BYTES // 8) for part in self._scaling)
        return ir.let(ir.cast(scales, "float32")), ir.let(ir.cast(zeros, "int32"))

    def field(self, words: Expr, number: int) -> Expr:
        assert self.bits
        lanes, dtype = ir.lanes_of(words), ir.scalar_type(words)
        return words >> ir.splat(number * self.bits, lanes, dtype) & ir.splat(2**self.bits - 1, lanes, dtype)

    @staticmethod
    def _fetch(part: Array, at: Expr, bytes_ahead: int) -> Expr:
        part.prefetch(at, bytes_ahead)  # The CPU does that too timidly.
        return ir.let(part.load(at, BLOCK))


class Product(ABC):
    @abstractmethod
    def prepare(self, x: Array, inputs: Expr, row: Expr) -> None:
        """Copy a row of the input, and pad it as the weights are."""

    @abstractmethod
    def tile(self, block: Expr, rows: Sequence[Expr]) -> list[Expr]:
        """A block's outputs for each of `rows`."""


class FloatProduct(Product):
    """For any CPU and any type of weights."""

    def __init__(self, weights: Weights, rows: Expr) -> None:
        self._weights, self._x = weights, ir.workspace(rows * weights.width)

    def prepare(self, x: Array, inputs: Expr, row: Expr) -> None:
        width = self._weights.width
        with ir.loop(ir.count_of(width, GROUP)) as group:
            self._x.store(row * width + group * GROUP, _padded(x, inputs, row, group))

    def tile(self, block: Expr, rows: Sequence[Expr]) -> list[Expr]:
        weights, together = self._weights, self._weights.column_inputs
        totals = [Register(ir.splat(0.0, BLOCK)) for _ in rows]
        starts = [ir.let(row * weights.width) for row in rows]

        def add(values: Expr, at: Expr) -> None:
            for start, total in zip(starts, totals, strict=True):
                total.add(values * ir.splat(self._x.load(start + at), BLOCK))

        if not weights.bits:
            with ir.loop(weights.columns) as number:
                add(ir.let(ir.cast(weights.column(block, number), "float32")), number)
            return [total.get() for total in totals]
        with ir.loop(ir.count_of(weights.width, GROUP)) as group:
            scales, zeros = weights.scaling(block, group)
            with ir.loop(GROUP // together) as step:
                number = ir.let(group * (GROUP // together) + step)
                words = weights.column(block, number)
                for field in range(together):
                    values = ir.cast(ir.cast(weights.field(words, field), "int32") - zeros, "float32")
                    add(ir.let(values * scales if weights.is_grouped else values), number * together + field)
        last_scales = ir.splat(1.0, BLOCK) if weights.is_grouped else weights.scaling(block, 0)[0]
        return [total.get() * last_scales for total in totals]


class IntegerProduct(Product):
    """With each row of the input scaled to int16, for x86's `pmaddwd`: twice the products an instruction.

    A shift and a mask pair each value in the low half of a word with its like in the high half. Zero points
    come off afterwards, times the sum of a run of inputs.
    """

    def __init__(self, weights: Weights, rows: Expr, lanes: int) -> None:
        self._weights, self._lanes = weights, lanes
        self._run = GROUP if weights.is_grouped else _MOST_PRODUCTS
        self._runs = ir.let(ir.count_of(weights.width, self._run))
        self._x = ir.workspace(rows * weights.width, "int16")
        self._row_scales, self._run_sums = ir.workspace(rows), ir.workspace(rows * self._runs, "int32")

    def prepare(self, x: Array, inputs: Expr, row: Expr) -> None:
        width, together = self._weights.width, self._weights.column_inputs
        largest = Register(ir.splat(1e-30, GROUP))
        with ir.loop(ir.count_of(width, GROUP)) as group:
            largest.set(tirx.max(largest.get(), tirx.abs(_padded(x, inputs, row, group))))
        extent = ir.reduce(largest.get(), tirx.max)
        self._row_scales.store(row, extent / float(_INT16_MAX))
        scale = ir.let(ir.splat(float(_INT16_MAX) / extent, GROUP))
        in_word = [field + half for field in range(together // 2) for half in (0, together // 2)]
        paired = [word + place for word in range(0, GROUP, together) for place in in_word]
        with ir.loop(self._runs) as run:
            total = Register(ir.splat(0, GROUP, "int32"))
            with ir.loop(self._steps(run, GROUP)) as step:
                group = ir.let(run * (self._run // GROUP) + step)
                values = ir.let(ir.nearest_integer(_padded(x, inputs, row, group) * scale))
                total.add(values)
                self._x.store(row * width + group * GROUP, ir.pick(ir.cast(values, "int16"), paired))
            self._run_sums.store(row * self._runs + run, ir.reduce(total.get(), operator.add))

    def tile(self, block: Expr, rows: Sequence[Expr]) -> list[Expr]:
        totals = [Register(ir.splat(0.0, BLOCK)) for _ in rows]
        with ir.loop(self._runs) as run:
            sums = self._sums(block, rows, run)
            scales, zeros = self._weights.scaling(block, run)
            for row, total, unsigned in zip(rows, totals, sums, strict=True):
                excess = zeros * ir.splat(self._run_sums.load(row * self._runs + run), BLOCK)
                total.add(ir.cast(unsigned - excess, "float32") * scales)
        row_scales = (ir.splat(self._row_scales.load(row), BLOCK) for row in rows)
        return [total.get() * scale for total, scale in zip(totals, row_scales, strict=True)]

    def _steps(self, run: Expr, inputs: int) -> Expr:
        """How many of `inputs` inputs a run has. The last one may be short."""
        if self._run == GROUP:
            return GROUP // inputs
        return ir.count_of(tirx.min(self._weights.width - run * self._run, ir.index(self._run)), inputs)

    def _sums(self, block: Expr, rows: Sequence[Expr], run: Expr) -> list[Expr]:
        weights, lanes, together = self._weights, self._lanes, self._weights.column_inputs
        slices = [range(first, first + lanes) for first in range(0, BLOCK, lanes)]
        # Few rows have too few sums in flight to hide an instruction's latency.
        chains = 2 if len(rows) * len(slices) <= 4 else 1
        zero = ir.splat(0, lanes, "int32")
        sums = [[[Register(zero) for _ in range(chains)] for _ in slices] for _ in rows]
        starts = [ir.let(row * weights.width + run * self._run) for row in rows]
        with ir.loop(self._steps(run, together)) as step:
            words = weights.column(block, run * (self._run // together) + step)
            halves = [tirx.reinterpret(f"uint16x{2 * lanes}", ir.pick(words, part)) for part in slices]
            for field in range(together // 2):
                pairs = [ir.let(weights.field(part, field)) for part in halves]
                for start, parts in zip(starts, sums, strict=True):
                    two = tirx.reinterpret("int32", self._x.load(start + step * together + 2 * field, 2))
                    values = tirx.reinterpret(f"int16x{2 * lanes}", ir.splat(two, lanes))
                    for part, pair in zip(parts, pairs, strict=True):
                        products = tirx.call_llvm_pure_intrin(f"int32x{lanes}", _PMADDWD[lanes], pair, values)
                        part[field % chains].add(products)
        joined = ([functools.reduce(operator.add, map(Register.get, part)) for part in row] for row in sums)
        return [tirx.Shuffle(parts, list(range(BLOCK))) for parts in joined]


def _padded(x: Array, inputs: Expr, row: Expr, group: Expr) -> Expr:
    """A group of a row's inputs, with zeros past its end."""
    start, left = ir.let(row * inputs + group * GROUP), ir.let(inputs - group * GROUP)
    values = Register(ir.splat(0.0, GROUP))
    with ir.when(left >= GROUP):
        values.set(x.load(start, GROUP))
    with ir.when(left < GROUP):
        partial = ir.local(GROUP)
        partial.store(0, ir.splat(0.0, GROUP))
        with ir.loop(left) as at:
            partial.store(at, x.load(start + at))
        values.set(partial.load(0, GROUP))
    return values.get()
