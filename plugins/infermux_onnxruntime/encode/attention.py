"""Attention within each text, as a loop over tiles of queries.

The runtime has no operator for packed texts on a CPU. With the loop nothing is padded, most models need no
mask, without which the fused kernel is faster, and a window costs only the keys that it sees.
"""

import numpy as np
import onnx_ir as ir

from infermux.plugin import SelfAttention
from infermux_onnxruntime.convert.attention import AttentionWriter
from infermux_onnxruntime.convert.writer import MICROSOFT

_HIDDEN = np.finfo(np.float16).min


class SelfAttentionWriter(AttentionWriter):
    def write_tiled(self, qkv: ir.Value, attention: SelfAttention) -> ir.Value:
        graph = self._graph
        queries, *shared = self._split(qkv, attention, attention.rotates)
        keys, values = (self._for_each_query_head(x, attention) for x in shared)
        tiles = graph.input("tiles", ["tiles", 4], np.int64)
        element = ir.DataType.from_numpy(np.dtype(self._recipe.float_type))

        number = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
        goes_on = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
        done = ir.Value(type=ir.SequenceType(ir.TensorType(element)))
        outer, graph.graph = graph.graph, ir.Graph([number, goes_on, done], [], nodes=[], name="tile")
        mixed = self._attend(graph.op("Gather", tiles, number), queries, keys, values, attention)
        graph.graph.outputs.extend([graph.op("Identity", goes_on), graph.op("SequenceInsert", done, mixed)])
        body, graph.graph = graph.graph, outer
        for value in (*body.inputs, *(value for node in body for value in node.outputs)):
            value.name = f"layer_{attention.layer}_{value.name}"  # Each graph numbers its own from zero.

        count = graph.op("Squeeze", graph.op("Shape", tiles, end=1))
        start = graph.op("SequenceEmpty", dtype=element)
        results = graph.op("Loop", count, graph.constant(np.array(True)), start, body=body)
        return graph.op("ConcatFromSequence", results, axis=1)

    def _for_each_query_head(self, x: ir.Value, attention: SelfAttention) -> ir.Value:
        graph, group = self._graph, attention.heads // attention.kv_heads
        if group == 1:
            return x
        by_head = graph.op("Reshape", x, graph.integers([0, 0, attention.kv_heads, 1, attention.head_size]))
        copies = graph.op("Expand", by_head, graph.integers([group, 1]))
        return graph.op("Reshape", copies, graph.integers([0, 0, attention.heads * attention.head_size]))

    def _attend(
        self, tile: ir.Value, queries: ir.Value, keys: ir.Value, values: ir.Value, attention: SelfAttention
    ) -> ir.Value:
        graph = self._graph
        start, stop, first_key, last_key = graph.ops("Split", tile, outputs=4, num_outputs=4)
        if attention.window:
            reach = graph.integers([attention.window - 1])
            first_key = graph.op("Max", first_key, graph.op("Sub", start, reach))
            last_key = graph.op("Min", last_key, graph.op("Add", stop, reach))
        rows, columns = (start, stop), (first_key, stop if attention.is_causal else last_key)
        axis = graph.integers([1])
        parts = [
            graph.op("Slice", x, *span, axis)
            for x, span in ((queries, rows), (keys, columns), (values, columns))
        ]
        has_bias = attention.window or attention.is_causal or attention.distance_bias is not None
        bias = self._bias(rows, columns, attention) if has_bias else None
        if self._recipe.on_gpu:
            return self._attend_unfused(parts, bias, attention)
        return graph.op(
            "MultiHeadAttention",
            *parts,
            *([None, None, bias] if has_bias else []),
            domain=MICROSOFT,
            num_heads=attention.heads,
            scale=float(attention.scale),
        )

    def _attend_unfused(
        self, parts: list[ir.Value], bias: ir.Value | None, attention: SelfAttention
    ) -> ir.Value:
        """On a software driver, WebGPU's fused operator is wrong for all but short texts."""
        graph, by_head = self._graph, self._graph.integers([0, 0, attention.heads, attention.head_size])
        queries, keys, values = (
            graph.op("Transpose", graph.op("Reshape", x, by_head), perm=order)
            for x, order in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scale = graph.constant(self._recipe.floats(np.array([attention.scale], np.float32)))
        scores = graph.op("MatMul", graph.op("Mul", queries, scale), keys)
        shares = graph.op("Softmax", scores if bias is None else graph.op("Add", scores, bias), axis=-1)
        mixed = graph.op("Transpose", graph.op("MatMul", shares, values), perm=[0, 2, 1, 3])
        return graph.op("Reshape", mixed, graph.integers([0, 0, attention.heads * attention.head_size]))

    def _bias(
        self, rows: tuple[ir.Value, ir.Value], columns: tuple[ir.Value, ir.Value], attention: SelfAttention
    ) -> ir.Value:
        """`[1, heads or 1, queries, keys]`, looked up by each key's distance from its query."""
        graph, table = self._graph, attention.bias_by_distance(float(_HIDDEN))
        reach = table.shape[1] // 2
        queries, keys = (
            graph.op("Range", *(graph.op("Squeeze", edge) for edge in span), graph.integers(1))
            for span in (rows, columns)
        )
        distances = graph.op("Sub", keys, graph.op("Unsqueeze", queries, graph.integers([1])))
        places = graph.op(
            "Add", graph.op("Clip", distances, *map(graph.integers, (-reach, reach))), graph.integers(reach)
        )
        return graph.op("Gather", graph.constant(self._recipe.floats(table[None])), places, axis=2)
