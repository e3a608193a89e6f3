"""Rows times a packed matrix. Blocks of outputs run in parallel, and each lane is one output's sum.

One kernel serves every size of matrix. A row's result does not depend on the rows beside it, to the last bit.
"""

import functools
from itertools import pairwise

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.products import FloatProduct, IntegerProduct, Product, Weights
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.program import BLOCK, Format


@ir.kernel
def matmul(kind: Format, tuning: Tuning) -> None:
    rows, inputs, outputs = ir.size("rows"), ir.size("inputs"), ir.size("outputs")
    x, weights, out = ir.tensor([1, rows, inputs]), Weights(kind), ir.tensor([1, rows, outputs])
    product: Product
    if tuning.integer_lanes and weights.bits:
        product = IntegerProduct(weights, rows, tuning.integer_lanes)
    else:
        product = FloatProduct(weights, rows)
    ir.each_row(rows, functools.partial(product.prepare, x, inputs))
    most = tuning.tiles[0]
    with ir.parallel(weights.blocks) as block, ir.loop(ir.count_of(rows, most)) as number:
        first, sums = ir.let(number * most), ir.local(most * BLOCK)
        count = ir.let(tirx.min(rows - first, ir.index(most)))
        # One pass that repeats a row beats two: weights arrive from memory only during the first.
        for tile, smaller in pairwise([*tuning.tiles, 0]):
            with ir.when(tirx.all(count > smaller, count <= tile)):
                tile_rows = [ir.let(tirx.min(first + row, rows - 1)) for row in range(tile)]
                for row, total in enumerate(product.tile(block, tile_rows)):
                    sums.store(row * BLOCK, total)
        with ir.loop(count) as row:
            at = ir.let((first + row) * outputs + block * BLOCK)
            _store(out, at, sums, row * BLOCK, ir.let(outputs - block * BLOCK))


def _store(out: Array, at: Expr, sums: Array, start: Expr, room: Expr) -> None:
    with ir.when(room >= BLOCK):
        out.store(at, sums.load(start, BLOCK))
    with ir.when(room < BLOCK), ir.loop(room) as lane:
        out.store(at + lane, sums.load(start + lane))
