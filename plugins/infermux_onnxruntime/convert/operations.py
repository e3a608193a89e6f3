"""The core's operations as ONNX nodes. Values are `[batch, tokens, width]`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from infermux.plugin import (
    Activation,
    Architecture,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Floats,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    SelectiveScan,
    UnsupportedFeatureError,
    require_handled,
)
from infermux_onnxruntime.convert.attention import AttentionWriter
from infermux_onnxruntime.convert.experts import ExpertsWriter
from infermux_onnxruntime.convert.matrices import FloatMatrix, QuantizedMatrix, Recipe, RowScaledMatrix
from infermux_onnxruntime.convert.recurrence import RecurrenceWriter
from infermux_onnxruntime.convert.stored_blocks import BlockMatrix, keeps
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter
from infermux_onnxruntime.decode.feeds import adapter_inputs

_ATTENTION_FIELDS = (
    *("layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm"),
    *("rope_frequencies", "long_rope_frequencies", "rotary_size", "rope_scale"),
)
# Operators and their attributes.
_FUNCTIONS: dict[Function, tuple[str, dict[str, Any]]] = {
    "silu": ("QuickGelu", {"domain": MICROSOFT, "alpha": 1.0}),
    "gelu": ("Gelu", {"domain": MICROSOFT}),
    "gelu_tanh": ("FastGelu", {"domain": MICROSOFT}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
}

_Stored = BlockMatrix | FloatMatrix | QuantizedMatrix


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
        self._recurrence = RecurrenceWriter(graph)
        self._experts = ExpertsWriter(graph, recipe, self.linear, self.activation)
        self._max_positions = architecture.max_positions
        self._vocab_size = architecture.vocab_size
        self._matrices: dict[str, _Stored] = {}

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
        product = self._multiplier(linear.weight).multiply(x)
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

    def sink_attention(self, qkv: ir.Value, attention: Attention, sinks: Floats) -> ir.Value:
        require_handled(attention, _ATTENTION_FIELDS, "onnxruntime")
        self._require_cpu("sink_attention")
        return self._attention.write(qkv, attention, sinks)

    def shared_attention(self, queries: ir.Value, attention: Attention) -> ir.Value:
        require_handled(attention, _ATTENTION_FIELDS, "onnxruntime")
        self._require_cpu("shared_attention")
        return self._attention.write_shared(queries, attention)

    def convolution(self, x: ir.Value, convolution: Convolution) -> ir.Value:
        require_handled(convolution, ("layer", "weight", "bias", "function"), "onnxruntime")
        self._require_cpu("convolution")
        y = self._recurrence.convolution(x, convolution)
        return self.apply(y, convolution.function) if convolution.function else y

    def delta_rule(self, qkv: ir.Value, steps: ir.Value, strengths: ir.Value, rule: DeltaRule) -> ir.Value:
        fields = ("layer", "key_heads", "value_heads", "key_size", "value_size", "decay")
        require_handled(rule, fields, "onnxruntime")
        self._require_cpu("delta_rule")
        return self._recurrence.delta_rule(qkv, steps, strengths, rule)

    def selective_scan(self, xbc: ir.Value, steps: ir.Value, scan: SelectiveScan) -> ir.Value:
        fields = ("layer", "heads", "groups", "head_size", "state_size", "decay", "skip")
        require_handled(scan, fields, "onnxruntime")
        self._require_cpu("selective_scan")
        return self._recurrence.selective_scan(xbc, steps, scan)

    def experts(self, x: ir.Value, scores: ir.Value, experts: Experts) -> ir.Value:
        require_handled(experts, ("chosen", "normalizes", "function", "gate_up", "down"), "onnxruntime")
        self._require_cpu("experts")
        return self._experts.write(x, scores, experts)

    def activation(self, x: ir.Value, activation: Activation) -> ir.Value:
        require_handled(activation, ("function", "size"), "onnxruntime")
        gate, up = self._graph.ops("Split", x, outputs=2, axis=-1, num_outputs=2)
        return self.multiply(self.apply(gate, activation.function), up)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._graph.op("Add", a, b)

    def wanted_rows(self, x: ir.Value) -> ir.Value:
        return self._graph.op("Gather", x, self._graph.input("logit_rows", ["rows"], np.int64), axis=1)

    def apply(self, x: ir.Value, function: Function) -> ir.Value:
        operator, attributes = _FUNCTIONS[function]
        return self._graph.op(operator, x, **attributes)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._graph.op("Mul", a, b)

    def scale(self, x: ir.Value, factor: float) -> ir.Value:
        return self.multiply(x, self._floats(np.array(factor, np.float32)))

    def scale_by_position(self, x: ir.Value, growth: float, period: int) -> ir.Value:
        graph = self._graph
        factors = 1 + growth * np.log1p(np.arange(self._max_positions // period + 1, dtype=np.float32))
        periods = graph.op(
            "Div", graph.input("position_ids", ["batch", "tokens"], np.int64), graph.integers(period)
        )
        return self.multiply(
            x, graph.op("Gather", self._floats(factors[:, None].astype(np.float32)), periods)
        )

    def columns(self, x: ir.Value, start: int, stop: int) -> ir.Value:
        return self._graph.op("Slice", x, *map(self._graph.integers, ([start], [stop], [2])))

    def grouped_columns(self, x: ir.Value, start: int, stop: int, size: int, width: int) -> ir.Value:
        picked = self.columns(self._graph.reshape(x, 0, -1, size), start, stop)
        return self._graph.reshape(picked, 0, -1, width // size * (stop - start))

    def weigh(self, x: ir.Value, weights: Floats) -> ir.Value:
        return self.multiply(x, self._floats(weights))

    def multiply_groups(self, x: ir.Value, factors: ir.Value, size: int, width: int) -> ir.Value:
        return self._graph.multiply_groups(x, factors, size, width)

    def concatenate(self, parts: Sequence[ir.Value]) -> ir.Value:
        return self._graph.op("Concat", *parts, axis=2)

    def grouped_norm(self, x: ir.Value, norm: Norm, width: int) -> ir.Value:
        graph = self._graph
        return graph.reshape(self.norm(graph.reshape(x, 0, -1, len(norm.weight)), norm), 0, -1, width)

    def layer_norm(self, x: ir.Value, norm: LayerNorm) -> ir.Value:
        weight, bias = self._floats(norm.weight), self._floats(norm.bias)
        return self._graph.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=float(norm.epsilon))

    def _require_cpu(self, operation: str) -> None:
        if self._recipe.on_gpu:
            raise UnsupportedFeatureError(
                f"This model needs the operation {operation}, which onnxruntime does not run on a GPU. "
                "Set device='cpu'."
            )

    def _adapt(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        """An adapter's matrices are inputs, so that all sessions share the base weights."""
        graph, (outputs, inputs), rank = self._graph, matrix.shape, f"rank of {matrix.name}"
        shapes: tuple[list[int | str], ...] = ([inputs, rank], [rank, outputs])
        for name, shape in zip(adapter_inputs(matrix.name), shapes, strict=True):
            x = graph.op("MatMul", x, graph.input(name, shape, self._recipe.float_type))
        return x

    def _floats(self, values: Floats) -> ir.Value:
        return self._graph.constant(self._recipe.floats(values))

    def _multiplier(self, matrix: Matrix) -> _Stored | RowScaledMatrix:
        if RowScaledMatrix.suits(matrix, self._recipe):
            return RowScaledMatrix(self._graph, matrix)
        return self._matrix(matrix)

    def _matrix(self, matrix: Matrix, *, is_table: bool = False) -> _Stored:
        if matrix.name not in self._matrices:
            stored: _Stored
            if self._recipe.weights.startswith("float"):
                stored = FloatMatrix(self._graph, matrix, self._recipe, is_table=is_table)
            elif matrix.blocks and keeps(matrix.blocks.format, is_table=is_table):
                stored = BlockMatrix(self._graph, matrix.blocks, self._recipe, is_table=is_table)
            else:
                is_vocabulary = is_table or matrix.shape[0] == self._vocab_size
                stored = QuantizedMatrix(self._graph, matrix, self._recipe, is_vocabulary=is_vocabulary)
            self._matrices[matrix.name] = stored
        return self._matrices[matrix.name]
