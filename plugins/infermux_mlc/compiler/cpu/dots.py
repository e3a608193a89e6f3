"""The innermost loop of a matrix product, for each kind of CPU, and how it wants its inputs rounded."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs
import tvm
from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr, Register
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.panels import GROUP, PANEL, WEIGHT_NORM, Panels

#: By row, and then by vector of outputs.
Grid = list[list[Expr]]


@attrs.frozen(kw_only=True)
class Operands:
    """One run of inputs, for a few rows and a few vectors of outputs.

    A *column* has a 32-bit word for each output: one float, or four bytes. A step covers two columns.
    """

    rows: int
    vectors: int
    steps: int
    #: By step, column and vector.
    weights: Callable[[Expr, int, int], Expr]
    #: By row, and by place in the run: words of inputs, and the words that take the weights' zero off.
    inputs: Callable[[int, Expr, int], Expr]
    bias: Callable[[int, Expr], Expr]
    prefetch: Callable[[Expr], None]


class Dot(ABC):
    """Its methods on inputs take a run of them, as vectors of 16."""

    #: How many inputs a word holds.
    together: int
    #: What it takes off each byte of weights by itself.
    shift = 0

    def __init__(self, panels: Panels, tuning: Tuning) -> None:
        self.lanes, self._panels, self._tuning = tuning.lanes, panels, tuning

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """The rows and vectors that are summed at once, tallest first."""
        return [(6, self._tuning.vectors), (2, 4), (1, min(8, PANEL // self.lanes))]

    def step_size(self, values: Sequence[Expr]) -> Expr:
        return _largest([tirx.abs(x) for x in values]) / float(2 ** (32 // self.together - 1) - 1)

    def words(self, rounded: Expr) -> Expr:
        return ir.bits_as(ir.cast(rounded, "int8"), "int32")

    def biases(self, rounded: Sequence[Expr]) -> list[Expr]:
        return [ir.total(ir.sum_of(rounded)) * (self.shift - self._panels.zero)]

    def sums(self, of: Operands) -> Grid:
        """As float32."""
        sums = self._registers(of, lambda row: ir.splat(of.bias(row, 0), self.lanes))
        with _steps(of) as step:
            for column in range(2):
                self._add_column(of, sums, step, column)
        return _floats(sums)

    @abstractmethod
    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None: ...

    def _registers(self, of: Operands, initial: Callable[[int], Expr]) -> Grid:
        return [[Register(initial(row)) for _ in range(of.vectors)] for row in range(of.rows)]

    def _add_products(
        self, of: Operands, sums: Grid, weights: Sequence[Expr], word: Expr, add: Callable[..., Expr]
    ) -> None:
        """`add` takes a sum, a vector of weights, and the row's word of inputs in each lane."""
        weights = [ir.let(x) for x in weights]
        for row, totals in enumerate(sums):
            inputs = ir.let(ir.splat(of.inputs(row, word, 1), self.lanes))
            for total, vector in zip(totals, weights, strict=True):
                total.set(add(total.get(), vector, inputs))


class Floats(Dot):
    """For any CPU and any weights."""

    together = 1

    def sums(self, of: Operands) -> Grid:
        sums = self._registers(of, lambda _: ir.splat(0.0, self.lanes))
        with _steps(of) as step:
            for column in range(2):
                self._add_column(of, sums, step, column)
        return _floats(sums)

    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None:
        words = [ir.let(of.weights(step, column, vector)) for vector in range(of.vectors)]
        count = 4 if self._panels.is_quantised else 1
        for byte in range(count):
            self._add_products(
                of,
                sums,
                [self._byte(x, byte) for x in words] if self._panels.is_quantised else words,
                (2 * step + column) * count + byte,
                lambda total, weights, inputs: total + weights * ir.bits_as(inputs, "float32"),
            )

    def _byte(self, words: Expr, number: int) -> Expr:
        places, mask, zero = (ir.splat(x, self.lanes, "int32") for x in (8 * number, 255, self._panels.zero))
        return ir.cast((words >> places & mask) - zero, "float32")


class Shorts(Dot):
    """int16 inputs, for x86's `pmaddwd`. With VNNI, LLVM joins it and the addition into `vpdpwssd`."""

    together = 2

    def words(self, rounded: Expr) -> Expr:
        """A shift and a mask pair the first byte of a word of weights with the third."""
        order = [first + place for first in range(0, 16, 4) for place in (0, 2, 1, 3)]
        return ir.bits_as(ir.pick(ir.cast(rounded, "int16"), order), "int32")

    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None:
        pairs = [ir.let(ir.bits_as(of.weights(step, column, n), "uint16")) for n in range(of.vectors)]
        eight, mask = (ir.splat(x, 2 * self.lanes, "uint16") for x in (8, 255))
        for half, weights in enumerate(([x & mask for x in pairs], [x >> eight for x in pairs])):
            word = (2 * step + column) * 2 + half
            self._add_products(of, sums, weights, word, lambda total, a, b: total + _pmaddwd(a, b))


class Vnni(Dot):
    """`vpdpbusd`, of AVX-512 or of AVX-VNNI."""

    together = 4

    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None:
        operand = "int8" if tvm.target.codegen.llvm_version_major() >= 22 else "int32"

        def add(total: Expr, *factors: Expr) -> Expr:
            name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
            return ir.intrinsic(name, "int32", self.lanes, total, *(ir.bits_as(x, operand) for x in factors))

        weights = [of.weights(step, column, vector) for vector in range(of.vectors)]
        self._add_products(of, sums, weights, 2 * step + column, add)


class ShortSums(Dot):
    """`pmaddubsw`, for x86 without VNNI. Sixteen products gather in each 16-bit lane before it is widened.

    That takes half the multiplications of widening each time, and cannot overflow: by Cauchy and Schwarz, a
    sum is at most the product of its factors' norms, and both are bounded when they are rounded. 4-bit
    blocks are small enough as they are.
    """

    together = 4
    # Rounding adds at most 2 to the norm of 16 values.
    _INPUT_NORM = 32767 // WEIGHT_NORM - 2

    @property
    def tiles(self) -> list[tuple[int, int]]:
        return [(self._tuning.vectors // 2 + 3, self._tuning.vectors), *super().tiles[1:]]

    def step_size(self, values: Sequence[Expr]) -> Expr:
        if not self._panels.is_spread:
            return super().step_size(values)
        # The instruction saturates unless each pair of inputs sums to 128 at most.
        pairs = [size + ir.partners(size, 1) for size in (ir.let(tirx.abs(x)) for x in values)]
        squares = _by_lane([x * x for x in values])
        return tirx.max(_largest(pairs) / 127.0, tirx.sqrt(_largest(squares)) / float(self._INPUT_NORM))

    def biases(self, rounded: Sequence[Expr]) -> list[Expr]:
        """Two 16-bit values for each group. They wrap round, and the products bring them back."""
        pairs = (ir.pick(x, [0, 2]) * ir.splat(-self._panels.zero, 2, "int32") for x in _by_lane(rounded))
        return [ir.bits_as(ir.cast(pair, "int16"), "int32") for pair in pairs]

    def sums(self, of: Operands) -> Grid:
        sums, steps = self._registers(of, lambda _: ir.splat(0, self.lanes, "int32")), GROUP // 8
        with ir.loop(of.steps // steps) as group:
            shorts = self._registers(
                of, lambda row: ir.bits_as(ir.splat(of.bias(row, group), self.lanes), "int16")
            )
            with ir.loop(steps) as number:
                of.prefetch(step := ir.let(group * steps + number))
                for column in range(2):
                    self._add_column(of, shorts, step, column)
            for totals, parts in zip(sums, shorts, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    total.add(_pmaddwd(part.get(), ir.splat(1, 2 * self.lanes, "int16")))
        return _floats(sums)

    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None:
        def add(total: Expr, *factors: Expr) -> Expr:
            name = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[self.lanes]
            return total + ir.intrinsic(name, "int16", 2 * self.lanes, *map(_bytes, factors))

        weights = [of.weights(step, column, vector) for vector in range(of.vectors)]
        self._add_products(of, sums, weights, 2 * step + column, add)


class Sdot(Dot):
    """Arm's `sdot`, which takes signed weights."""

    together, shift = 4, 128

    def _add_column(self, of: Operands, sums: Grid, step: Expr, column: int) -> None:
        weights = [_signed(of.weights(step, column, vector)) for vector in range(of.vectors)]
        self._add_products(of, sums, weights, 2 * step + column, functools.partial(_neon, "sdot"))


class Smmla(Sdot):
    """Arm's `smmla`, which multiplies two rows by two outputs, over eight inputs."""

    def sums(self, of: Operands) -> Grid:
        if of.rows % 2:
            return super().sums(of)
        pairs = [range(first, first + 2) for first in range(0, of.rows, 2)]
        initial = [
            tirx.Shuffle([ir.splat(of.bias(row, 0), 2) for row in pair], [0, 1, 2, 3]) for pair in pairs
        ]
        sums = [[Register(x) for _ in range(2 * of.vectors)] for x in initial]
        with _steps(of) as step:
            inputs = [
                ir.let(tirx.Shuffle([of.inputs(row, 2 * step, 2) for row in pair], [0, 1, 2, 3]))
                for pair in pairs
            ]
            for vector in range(of.vectors):
                columns = [ir.let(_signed(of.weights(step, column, vector))) for column in range(2)]
                for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                    weights = ir.let(tirx.Shuffle(columns, order))
                    for totals, rows in zip(sums, inputs, strict=True):
                        total = totals[2 * vector + half]
                        total.set(_neon("smmla", total.get(), rows, weights))
        return [
            [tirx.Shuffle(halves[n : n + 2], order) for n in range(0, len(halves), 2)]
            for halves in _floats(sums)
            for order in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]


def choose_dot(panels: Panels, tuning: Tuning) -> Dot:
    features = tuning.features
    kind: type[Dot]
    if not panels.is_quantised or tuning.activations == "float32":
        kind = Floats
    elif "dotprod" in features:
        kind = Floats if panels.kind == "rows8" else Smmla if "i8mm" in features else Sdot
    elif tuning.activations == "int16" or panels.kind == "rows8":  # One scale a row wants finer inputs.
        kind = Shorts
    elif ("avx512vnni" if tuning.lanes == 16 else "avxvnni") in features:
        kind = Vnni
    else:
        kind = ShortSums if panels.is_spread or panels.bits == 4 else Shorts
    return kind(panels, tuning)


@contextmanager
def _steps(of: Operands) -> Iterator[Expr]:
    with ir.loop(of.steps) as step:
        of.prefetch(step)
        yield step


def _floats(sums: Grid) -> Grid:
    return [[ir.cast(total.get(), "float32") for total in row] for row in sums]


def _largest(vectors: Sequence[Expr]) -> Expr:
    return ir.reduce(functools.reduce(tirx.max, vectors), tirx.max)


def _by_lane(vectors: Sequence[Expr]) -> list[Expr]:
    """For each group of 32 values, the sums of those that meet in one lane of `ShortSums`."""
    sums = [ir.let(a + b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    for distance in (1, 4, 8):
        sums = [ir.let(x + ir.partners(x, distance)) for x in sums]
    return sums


def _pmaddwd(a: Expr, b: Expr) -> Expr:
    a, b = ir.bits_as(a, "int16"), ir.bits_as(b, "int16")
    lanes = ir.lanes_of(a) // 2
    return ir.intrinsic({8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes], "int32", lanes, a, b)


def _bytes(words: Expr) -> Expr:
    return ir.bits_as(words, "int8")


def _signed(words: Expr) -> Expr:
    return ir.bits_as(_bytes(words) ^ ir.splat(-128, 16, "int8"), "int32")


def _neon(name: str, total: Expr, *factors: Expr) -> Expr:
    return ir.intrinsic(f"aarch64.neon.{name}", "int32", 4, total, *map(_bytes, factors))
