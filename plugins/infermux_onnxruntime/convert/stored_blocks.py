"""A matrix with the codes and scales that its file has, where `MatMulNBits` is fast with them."""

import numpy as np
import onnx_ir as ir

from infermux.plugin import BlockFormat, StoredBlocks, pack_nibbles
from infermux_onnxruntime.convert.matrices import ACCURACY_LEVELS, Recipe
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter

_BLOCK_SIZE = 32


def keeps(form: BlockFormat, *, is_table: bool = False) -> bool:
    """Smaller blocks, or offsets beside 8 bits, would take more bytes and more time than int8."""
    return form.group_size == _BLOCK_SIZE and not (form.has_offsets and (form.bits > 4 or is_table))


class BlockMatrix:
    def __init__(self, graph: GraphWriter, stored: StoredBlocks, recipe: Recipe, *, is_table: bool) -> None:
        self._graph, self._recipe = graph, recipe
        blocks, bits = stored.load(), 8 if stored.format.bits > 4 or is_table else 4
        # Without zero points, the operator reads codes around the middle of their range.
        codes = blocks.codes.view(np.uint8) ^ 0x80 if bits == 8 else pack_nibbles(blocks.codes + 8)
        self._parts = [graph.constant(codes), graph.constant(recipe.floats(blocks.scales))]
        self._offsets = None if blocks.offsets is None else graph.constant(recipe.floats(blocks.offsets.T))
        self._attributes = {
            "N": len(codes),
            "K": blocks.codes[0].size,
            "bits": bits,
            "block_size": _BLOCK_SIZE,
            "accuracy_level": ACCURACY_LEVELS[recipe.activations],
        }

    def multiply(self, x: ir.Value) -> ir.Value:
        graph = self._graph
        product = graph.op("MatMulNBits", x, *self._parts, domain=MICROSOFT, **self._attributes)
        if self._offsets is None:
            return product
        # As zero points they would be floats, which have no fast kernel. An offset meets its block's sum.
        groups = graph.integers([0, 0, self._attributes["K"] // _BLOCK_SIZE, _BLOCK_SIZE])
        sums = graph.op("ReduceSum", graph.op("Reshape", x, groups), graph.integers([-1]), keepdims=0)
        return graph.op("Add", product, graph.op("MatMul", sums, self._offsets))

    def look_up(self, ids: ir.Value) -> ir.Value:
        graph = self._graph
        codes, scales = (graph.op("Gather", part, ids) for part in self._parts)
        middle = graph.constant(self._recipe.floats(np.array(128, np.float32)))
        steps = graph.op("Sub", graph.cast(codes, self._recipe.float_type), middle)
        rows = graph.op("Mul", steps, graph.op("Unsqueeze", scales, graph.integers([-1])))
        return graph.op("Reshape", rows, graph.integers([0, 0, -1]))
