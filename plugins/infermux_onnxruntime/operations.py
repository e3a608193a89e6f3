"""The core's operations as ONNX nodes. Values are `[batch, tokens, width]`."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from infermux.plugin import Activation, Architecture, Attention, Floats, Linear, Matrix, Norm, require_handled
from infermux_onnxruntime.matrices import FloatMatrix, QuantizedMatrix, Recipe
from infermux_onnxruntime.writer import MICROSOFT, GraphWriter

_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
# GroupQueryAttention rotates only heads whose size is a multiple of this.
_HEAD_MULTIPLE = 16


def write_model(architecture: Architecture, path: Path, recipe: Recipe) -> None:
    with path.with_name(f"{path.name}.data").open("wb") as data:
        graph = GraphWriter(data)
        logits = architecture.build(OnnxOperations(graph, architecture.max_positions, recipe))
        if recipe.float_type != _FLOAT:
            logits = graph.op("Cast", logits, to=_FLOAT)
        graph.output(logits, "logits", _FLOAT, ["batch", "rows", architecture.vocab_size])
    graph.fuse_residual_norms()
    graph.save(path)


class OnnxOperations:
    def __init__(self, graph: GraphWriter, max_positions: int, recipe: Recipe) -> None:
        self._graph = graph
        self._max_positions = max_positions
        self._recipe = recipe
        self._matrices: dict[str, FloatMatrix | QuantizedMatrix] = {}
        self._rope_tables: dict[bytes, list[ir.Value]] = {}
        self._ids = graph.input("input_ids", _INT64, ["batch", "tokens"])
        mask = graph.input("attention_mask", _INT64, ["batch", "total"])
        self._rows = graph.input("logit_rows", _INT64, ["rows"])
        lengths = graph.op("ReduceSum", mask, graph.integers([1]), keepdims=0)
        self._last_positions = graph.op("Cast", graph.op("Sub", lengths, graph.integers(1)), to=_INT32)
        self._total = graph.op(
            "Cast", graph.op("Gather", graph.op("Shape", mask), graph.integers(1)), to=_INT32
        )

    def embedding(self, table: Matrix) -> ir.Value:
        return self._matrix(table, is_table=True).look_up(self._ids)

    def linear(self, x: ir.Value, linear: Linear) -> ir.Value:
        require_handled(linear, ("weight", "bias"), "onnxruntime")
        product = self._matrix(linear.weight).multiply(x)
        return product if linear.bias is None else self.add(product, self._floats(linear.bias))

    def norm(self, x: ir.Value, norm: Norm) -> ir.Value:
        require_handled(norm, ("weight", "epsilon"), "onnxruntime")
        weight = self._floats(norm.weight)
        return self._graph.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=float(norm.epsilon))

    def attention(self, qkv: ir.Value, attention: Attention) -> ir.Value:
        handled = ("layer", "heads", "kv_heads", "head_size", "scale", "rope_frequencies")
        require_handled(attention, handled, "onnxruntime")
        graph, size, float_type = self._graph, attention.head_size, self._recipe.float_type
        padded = size + -size % _HEAD_MULTIPLE
        shape: list[int | str] = ["batch", attention.kv_heads, "capacity", padded]
        names = [f"{attention.layer}.key", f"{attention.layer}.value"]
        mixed, *presents = graph.ops(
            "GroupQueryAttention",
            self._resize_half_heads(qkv, size, padded),
            None,
            None,
            *(graph.input(f"past_key_values.{name}", float_type, shape) for name in names),
            self._last_positions,
            self._total,
            *self._rope(attention, padded),
            outputs=3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
            do_rotary=1,
        )
        for present, name in zip(presents, names, strict=True):
            graph.output(present, f"present.{name}", float_type, [*shape[:2], "new_capacity", padded])
        return self._resize_half_heads(mixed, padded, size)

    def activation(self, x: ir.Value, activation: Activation) -> ir.Value:
        require_handled(activation, ("function", "size"), "onnxruntime")
        graph = self._graph
        gate, up = graph.ops("Split", x, outputs=2, axis=-1, num_outputs=2)
        return graph.op("Mul", graph.op("QuickGelu", gate, alpha=1.0, domain=MICROSOFT), up)  # That is SiLU.

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._graph.op("Add", a, b)

    def wanted_rows(self, x: ir.Value) -> ir.Value:
        return self._graph.op("Gather", x, self._rows, axis=1)

    def _floats(self, values: Floats) -> ir.Value:
        return self._graph.constant(self._recipe.floats(values))

    def _matrix(self, matrix: Matrix, *, is_table: bool = False) -> FloatMatrix | QuantizedMatrix:
        if matrix.name not in self._matrices:
            stored: FloatMatrix | QuantizedMatrix
            if self._recipe.weights.startswith("float"):
                stored = FloatMatrix(self._graph, matrix, self._recipe, is_table=is_table)
            else:
                bits = 8 if self._recipe.weights == "int8" or matrix.sensitive or is_table else 4
                stored = QuantizedMatrix(self._graph, matrix, self._recipe, bits=bits)
            self._matrices[matrix.name] = stored
        return self._matrices[matrix.name]

    def _rope(self, attention: Attention, head_size: int) -> list[ir.Value]:
        frequencies = np.pad(attention.rope_frequencies, (0, (head_size - attention.head_size) // 2))
        if (key := frequencies.tobytes()) not in self._rope_tables:
            angles = np.arange(self._max_positions, dtype=np.float32)[:, None] * frequencies
            self._rope_tables[key] = [self._floats(wave(angles)) for wave in (np.cos, np.sin)]
        return self._rope_tables[key]

    def _resize_half_heads(self, x: ir.Value, size: int, new_size: int) -> ir.Value:
        """Pad each half of each head with zeros, which change no score, or cut them off again."""
        if size == new_size:
            return x
        graph = self._graph
        halves = graph.op("Reshape", x, graph.integers([0, 0, -1, size // 2]))
        resized = graph.op("Pad", halves, graph.integers([0] * 7 + [(new_size - size) // 2]))
        return graph.op("Reshape", resized, graph.integers([0, 0, -1]))
