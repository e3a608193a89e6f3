"""Rows times a packed matrix. Blocks of outputs run in parallel, and each lane is one output's sum."""

import functools
import math
import operator
from collections.abc import Sequence

import attrs
from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.program import BLOCK, GROUP, Packing

_PREFETCH_BYTES = 4096
_CACHE_LINE = 64
# Inputs in one turn of the inner loop: a cache line of int8.
_STEP = 4
_INT16_MAX = 32767
# This many products of an int16 and an int8 cannot overflow an int32.
_MOST_PRODUCTS = 512
_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


@attrs.frozen(kw_only=True)
class Tuning:
    #: Rows that share each load of weights, largest first. Their sums must fit the vector registers.
    tiles: tuple[int, ...]
    #: The 32-bit lanes of `pmaddwd`, or `None` to multiply quantised weights as floats.
    integer_lanes: int | None

    @classmethod
    def choose(cls, features: Sequence[str], activations: str) -> "Tuning":
        wide = "avx512bw" in features
        lanes = (16 if wide else 8) if activations == "int16" else None
        return cls(tiles=(8, 3, 1) if wide else (4, 1), integer_lanes=lanes)


@ir.kernel
def matmul(packing: Packing, tuning: Tuning) -> None:
    rows = ir.size("rows")
    x = ir.tensor([1, rows, packing.inputs])
    parts = [ir.tensor(part.shape, part.dtype) for part in packing.parts("cpu")]
    out = ir.tensor([1, rows, packing.outputs])
    product: _Product
    if tuning.integer_lanes and packing.format in ("int8", "int4"):
        product = _IntegerProduct(packing, parts, rows, tuning.integer_lanes)
    else:
        product = _Product(packing, parts, rows)
    ir.each_row(rows, functools.partial(product.prepare, x))
    with ir.parallel(packing.blocks) as block:
        done = ir.index(0)
        for tile in tuning.tiles:
            tiles = ir.let((rows - done) // tile)
            with ir.loop(tiles) as number:
                tile_rows = [done + number * tile + row for row in range(tile)]
                for row, sums in zip(tile_rows, product.tile(block, tile_rows), strict=True):
                    _store(out, packing, row, block, sums)
            done = ir.let(done + tiles * tile)


def _store(out: Array, packing: Packing, row: Expr, block: Expr, sums: Expr) -> None:
    at, sums = row * packing.outputs + block * BLOCK, ir.let(sums)
    whole, rest = divmod(packing.outputs, BLOCK)
    with ir.when(block < whole):
        out.store(at, sums)
    if rest:
        with ir.when(block >= whole):
            out.store(at, ir.pick(sums, range(rest)))


class _Product:
    """In float32, for any CPU and any type of weights."""

    _input_type = "float32"

    def __init__(self, packing: Packing, parts: Sequence[Array], rows: Expr) -> None:
        self._packing, self._width = packing, packing.padded_inputs
        self._values, *self._scaling = parts
        self._x = ir.workspace(rows * self._width, self._input_type)
        #: Inputs that are summed before a scale is applied.
        self._run = GROUP if packing.format == "int4" else self._width

    def prepare(self, x: Array, row: Expr) -> None:
        """Copy a row of the input, and pad it as the weights are."""
        inputs = self._packing.inputs
        scale = self._input_scale(x, row)
        with ir.vectors(inputs) as (at, lanes):
            value = x.load(row * inputs + at, lanes)
            if scale is not None:
                value = ir.cast(ir.nearest_integer(value * ir.splat(scale, lanes)), self._input_type)
            self._x.store(row * self._width + at, value)
        with ir.loop(self._width - inputs) as at:
            self._x.store(row * self._width + inputs + at, ir.splat(0, 1, self._input_type))

    def tile(self, block: Expr, rows: Sequence[Expr]) -> list[Expr]:
        """A block's outputs for each of `rows`."""
        totals = [Register(ir.splat(0.0, BLOCK)) for _ in rows]
        with ir.loop(self._width // self._run) as run:
            group = block * self._packing.groups + run if self._packing.format == "int4" else block
            for total, sums in zip(totals, self._sums(block, rows, run, group), strict=True):
                total.add(sums * self._scaling[0].load(group * BLOCK, BLOCK) if self._scaling else sums)
        return [total.get() for total in totals]

    def _input_scale(self, x: Array, row: Expr) -> Expr | None:
        return None

    def _sums(self, block: Expr, rows: Sequence[Expr], run: Expr, group: Expr) -> list[Expr]:
        # A lone row has too few sums in flight to hide the latency of adding.
        chains = _STEP if len(rows) == 1 else 1
        sums = [[Register(ir.splat(0.0, BLOCK)) for _ in range(chains)] for _ in rows]
        zeros = self._zero_points(group)
        with ir.loop(self._run // _STEP) as step:
            at = run * self._run + step * _STEP
            start = self._fetch(block, at)
            for offset in range(_STEP):
                if self._scaling:
                    pairs = ir.let(self._pairs(start, offset // 2, zeros, 0, BLOCK))
                    weights = ir.pick(pairs, range(offset % 2, 2 * BLOCK, 2))
                else:
                    weights = self._values.load(start + offset * BLOCK, BLOCK)
                weights = ir.let(ir.cast(weights, "float32"))
                for row, chain in zip(rows, sums, strict=True):
                    value = self._x.load(row * self._width + at + offset)
                    chain[offset % chains].add(weights * ir.splat(value, BLOCK))
        return [functools.reduce(operator.add, (part.get() for part in chain)) for chain in sums]

    def _fetch(self, block: Expr, at: Expr) -> Expr:
        """Where a step's weights start. Asks for those that come later, which the CPU does too timidly."""
        kind = self._packing.format
        start = ir.let((block * self._width + at) * (BLOCK // 2 if kind == "int4" else BLOCK))
        step_bytes = _STEP * BLOCK * {"float32": 4, "float16": 2}.get(kind, 1)
        for line in range(0, step_bytes, _CACHE_LINE):
            self._values.prefetch(start, _PREFETCH_BYTES + line)
        return start

    def _zero_points(self, group: Expr) -> Expr | None:
        """int16, each twice, to match the pairs."""
        if self._packing.format != "int4":
            return None
        zeros = ir.let(ir.cast(self._scaling[1].load(group * BLOCK, BLOCK), "int16"))
        return ir.let(tirx.Shuffle([zeros, zeros], [lane // 2 for lane in range(2 * BLOCK)]))

    def _pairs(self, start: Expr, pair: int, zeros: Expr | None, first: int, outputs: int) -> Expr:
        """int16: two neighbouring weights of each of `outputs` outputs, from the block's `first`."""
        lanes = 2 * outputs
        if zeros is None:
            return ir.cast(self._values.load(start + 2 * (pair * BLOCK + first), lanes), "int16")
        both = ir.cast(self._values.load(start + 2 * first, lanes), "int16")
        half = both >> ir.splat(4, lanes, "int16") if pair else both & ir.splat(15, lanes, "int16")
        return half - ir.pick(zeros, range(2 * first, 2 * first + lanes))


class _IntegerProduct(_Product):
    """With each row of the input scaled to int16, for x86's `pmaddwd`: twice the products an instruction."""

    _input_type = "int16"

    def __init__(self, packing: Packing, parts: Sequence[Array], rows: Expr, lanes: int) -> None:
        super().__init__(packing, parts, rows)
        self._lanes = lanes
        self._row_scales = ir.workspace(rows)
        longest = min(self._run, _MOST_PRODUCTS)
        self._run = max(run for run in range(GROUP, longest + 1, GROUP) if self._width % run == 0)

    def tile(self, block: Expr, rows: Sequence[Expr]) -> list[Expr]:
        totals = zip(rows, super().tile(block, rows), strict=True)
        return [total * ir.splat(self._row_scales.load(row), BLOCK) for row, total in totals]

    def _input_scale(self, x: Array, row: Expr) -> Expr:
        inputs = self._packing.inputs
        largest = Register(ir.splat(1e-30, math.gcd(inputs, 16)))
        with ir.vectors(inputs) as (at, lanes):
            largest.set(tirx.max(largest.get(), tirx.abs(x.load(row * inputs + at, lanes))))
        extent = ir.reduce(largest.get(), tirx.max)
        self._row_scales.store(row, extent / float(_INT16_MAX))
        return ir.let(float(_INT16_MAX) / extent)

    def _sums(self, block: Expr, rows: Sequence[Expr], run: Expr, group: Expr) -> list[Expr]:
        lanes, firsts = self._lanes, range(0, BLOCK, self._lanes)
        sums = [[Register(ir.splat(0, lanes, "int32")) for _ in firsts] for _ in rows]
        zeros = self._zero_points(group)
        with ir.loop(self._run // _STEP) as step:
            at = run * self._run + step * _STEP
            start = self._fetch(block, at)
            for pair in range(_STEP // 2):
                weights = [ir.let(self._pairs(start, pair, zeros, first, lanes)) for first in firsts]
                for row, parts in zip(rows, sums, strict=True):
                    two = tirx.reinterpret("int32", self._x.load(row * self._width + at + 2 * pair, 2))
                    values = ir.let(tirx.reinterpret(f"int16x{2 * lanes}", ir.splat(two, lanes)))
                    for part, weight in zip(parts, weights, strict=True):
                        part.add(
                            tirx.call_llvm_pure_intrin(f"int32x{lanes}", _PMADDWD[lanes], weight, values)
                        )
        joined = (tirx.Shuffle([part.get() for part in parts], list(range(BLOCK))) for parts in sums)
        return [ir.cast(vector, "float32") for vector in joined]
