"""The core's operations as ONNX nodes. Values are `[batch, tokens, width]`."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from infermux.plugin import Activation, Architecture, Attention, Floats, Linear, Matrix, Norm, require_handled
from infermux_onnxruntime.convert.attention import AttentionWriter
from infermux_onnxruntime.convert.matrices import FloatMatrix, QuantizedMatrix, Recipe
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter
from infermux_onnxruntime.decode.feeds import adapter_inputs

_ATTENTION_FIELDS = (
    *("layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm"),
    *("rope_frequencies", "long_rope_frequencies", "rotary_size", "rope_scale"),
)
# Operators and their attributes.
_ACTIVATIONS = {"silu": ("QuickGelu", {"alpha": 1.0}), "gelu_tanh": ("FastGelu", {})}


def write_model(architecture: Architecture, path: Path, recipe: Recipe) -> None:
    with path.with_name(f"{path.name}.data").open("wb") as data:
        graph = GraphWriter(data)
        logits = architecture.build(OnnxOperations(graph, architecture, recipe))
        if recipe.float_type != np.float32:
            logits = graph.cast(logits, np.float32)
        graph.output(logits, "logits", ["batch", "rows", architecture.vocab_size], np.float32)
    graph.fuse_residual_norms()
    graph.save(path)


class OnnxOperations:
    def __init__(self, graph: GraphWriter, architecture: Architecture, recipe: Recipe) -> None:
        self._graph = graph
        self._recipe = recipe
        self._attention = AttentionWriter(graph, recipe, architecture.max_positions, self.norm)
        self._vocab_size = architecture.vocab_size
        self._matrices: dict[str, FloatMatrix | QuantizedMatrix] = {}

    def embedding(self, table: Matrix) -> ir.Value:
        ids = self._graph.input("input_ids", ["batch", "tokens"], np.int64)
        return self._matrix(table, is_table=True).look_up(ids)

    def replace_rows(self, x: ir.Value) -> ir.Value:
        graph = self._graph  # Both inputs broadcast, so a step without embeddings gives one value each.
        replaced = graph.input("replaced", [1, "given", 1], np.bool_)
        embeddings = graph.input("embeddings", [1, "given", "given_width"], self._recipe.float_type)
        return graph.op("Where", replaced, embeddings, x)

    def linear(self, x: ir.Value, linear: Linear) -> ir.Value:
        require_handled(linear, ("weight", "bias", "lora_rank"), "onnxruntime")
        product = self._matrix(linear.weight).multiply(x)
        if linear.bias is not None:
            product = self.add(product, self._floats(linear.bias))
        return product if linear.lora_rank is None else self.add(product, self._adapt(x, linear.weight))

    def norm(self, x: ir.Value, norm: Norm) -> ir.Value:
        require_handled(norm, ("weight", "epsilon"), "onnxruntime")
        weight = self._floats(norm.weight)
        return self._graph.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=float(norm.epsilon))

    def attention(self, qkv: ir.Value, attention: Attention) -> ir.Value:
        require_handled(attention, _ATTENTION_FIELDS, "onnxruntime")
        return self._attention.write(qkv, attention)

    def activation(self, x: ir.Value, activation: Activation) -> ir.Value:
        require_handled(activation, ("function", "size"), "onnxruntime")
        graph, (operator, attributes) = self._graph, _ACTIVATIONS[activation.function]
        gate, up = graph.ops("Split", x, outputs=2, axis=-1, num_outputs=2)
        return graph.op("Mul", graph.op(operator, gate, domain=MICROSOFT, **attributes), up)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._graph.op("Add", a, b)

    def wanted_rows(self, x: ir.Value) -> ir.Value:
        return self._graph.op("Gather", x, self._graph.input("logit_rows", ["rows"], np.int64), axis=1)

    def _adapt(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        """An adapter's matrices are inputs, so that all sessions share the base weights."""
        graph, (outputs, inputs), rank = self._graph, matrix.shape, f"rank of {matrix.name}"
        shapes: tuple[list[int | str], ...] = ([inputs, rank], [rank, outputs])
        for name, shape in zip(adapter_inputs(matrix.name), shapes, strict=True):
            x = graph.op("MatMul", x, graph.input(name, shape, self._recipe.float_type))
        return x

    def _floats(self, values: Floats) -> ir.Value:
        return self._graph.constant(self._recipe.floats(values))

    def _matrix(self, matrix: Matrix, *, is_table: bool = False) -> FloatMatrix | QuantizedMatrix:
        if matrix.name not in self._matrices:
            stored: FloatMatrix | QuantizedMatrix
            if self._recipe.weights.startswith("float"):
                stored = FloatMatrix(self._graph, matrix, self._recipe, is_table=is_table)
            else:
                is_vocabulary = is_table or matrix.shape[0] == self._vocab_size
                stored = QuantizedMatrix(self._graph, matrix, self._recipe, is_vocabulary=is_vocabulary)
            self._matrices[matrix.name] = stored
        return self._matrices[matrix.name]
