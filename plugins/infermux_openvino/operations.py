"""The core's operations as OpenVINO nodes. Values are `[batch, tokens, width]`.

The graph is stateful, with optimum-intel's input names and its pattern around attention, because that is what
OpenVINO's own transformations recognise: the one that pages the cache, and those that fuse kernels.
"""

from collections.abc import Callable

import numpy as np

from infermux.plugin import Activation, Architecture, Attention, Linear, Matrix, Norm, require_handled
from infermux_openvino.rows import pick_rows, rows_parameter
from infermux_openvino.runtime import ops, ov


def build_model(architecture: Architecture, store_matrix: Callable[[Matrix], ov.Node]) -> ov.Model:
    operations = OpenVINOOperations(store_matrix)
    logits = architecture.build(operations)
    logits.get_tensor().set_names({"logits"})
    return ov.Model([ops.result(logits)], operations.sinks, operations.parameters, "decoder")


class OpenVINOOperations:
    def __init__(self, store_matrix: Callable[[Matrix], ov.Node]) -> None:
        self._store_matrix = store_matrix
        self._matrices: dict[str, ov.Node] = {}
        self._waves: dict[bytes, tuple[ov.Node, ov.Node]] = {}
        self._ids = _parameter("input_ids", [-1, -1], np.int64)
        mask = _parameter("attention_mask", [-1, -1], np.int64)
        self._positions = _parameter("position_ids", [-1, -1], np.int64)
        self._beams = _parameter("beam_idx", [-1], np.int32)
        self._rows = rows_parameter()
        self.parameters = [self._ids, mask, self._positions, self._beams, self._rows]
        self.sinks: list[ov.Node] = []
        self._batch = ops.gather(ops.shape_of(self._ids), [0], 0)
        self._bias = _causal_bias(mask, self._ids)

    def embedding(self, table: Matrix) -> ov.Output:
        return ops.gather(self._matrix(table), self._ids, 0).output(0)

    def linear(self, x: ov.Output, linear: Linear) -> ov.Output:
        require_handled(linear, ("weight", "bias"), "openvino")
        product = ops.matmul(x, self._matrix(linear.weight), False, True)
        return (product if linear.bias is None else ops.add(product, linear.bias[None, None])).output(0)

    def norm(self, x: ov.Output, norm: Norm) -> ov.Output:
        require_handled(norm, ("weight", "epsilon"), "openvino")
        mean = ops.reduce_mean(ops.power(x, _scalar(2)), [-1], keep_dims=True)
        inverse = ops.divide(_scalar(1), ops.sqrt(ops.add(mean, _scalar(norm.epsilon))))
        return ops.multiply(norm.weight[None, None], ops.multiply(x, inverse)).output(0)

    def attention(self, qkv: ov.Output, attention: Attention) -> ov.Output:
        handled = ("layer", "heads", "kv_heads", "head_size", "scale", "rope_frequencies")
        require_handled(attention, handled, "openvino")
        size, counts = attention.head_size, [attention.heads, attention.kv_heads, attention.kv_heads]
        parts = ops.variadic_split(qkv, -1, [count * size for count in counts]).outputs()
        queries, keys, values = (  # [batch, heads, tokens, size]
            ops.transpose(ops.reshape(part, [0, 0, count, size], special_zero=True), [0, 2, 1, 3])
            for part, count in zip(parts, counts, strict=True)
        )
        mixed = ops.scaled_dot_product_attention(
            self._rotate(queries, attention),
            self._remember(self._rotate(keys, attention), "key", attention),
            self._remember(values, "value", attention),
            self._bias,
            ops.constant(np.float32(attention.scale)),
        )
        width = attention.heads * size
        return ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, width], special_zero=True).output(0)

    def activation(self, x: ov.Output, activation: Activation) -> ov.Output:
        require_handled(activation, ("function", "size"), "openvino")
        gate, up = ops.variadic_split(x, -1, [activation.size] * 2).outputs()
        return ops.multiply(ops.swish(gate), up).output(0)

    def add(self, a: ov.Output, b: ov.Output) -> ov.Output:
        return ops.add(a, b).output(0)

    def wanted_rows(self, x: ov.Output) -> ov.Output:
        return pick_rows(x, self._rows)

    def _matrix(self, matrix: Matrix) -> ov.Node:
        if matrix.name not in self._matrices:
            self._matrices[matrix.name] = self._store_matrix(matrix)
        return self._matrices[matrix.name]

    def _rotate(self, x: ov.Node, attention: Attention) -> ov.Node:
        if (key := attention.rope_frequencies.tobytes()) not in self._waves:
            positions = ops.convert(ops.unsqueeze(self._positions, 2), ov.Type.f32)
            angles = ops.multiply(positions, np.tile(attention.rope_frequencies, 2)[None, None])
            self._waves[key] = ops.unsqueeze(ops.cos(angles), 1), ops.unsqueeze(ops.sin(angles), 1)
        cos, sin = self._waves[key]
        half = attention.head_size // 2
        first = ops.slice(x, [0], [half], [1], [3])
        second = ops.slice(x, [half], [np.iinfo(np.int64).max], [1], [3])
        turned = ops.concat([ops.multiply(second, np.full((1, 1, 1, 1), -1, np.float32)), first], -1)
        return ops.add(ops.multiply(x, cos), ops.multiply(turned, sin))

    def _remember(self, new: ov.Node, kind: str, attention: Attention) -> ov.Node:
        """Append to the layer's state, and give all of it with a copy of each head for its queries."""
        kv_heads, size = attention.kv_heads, attention.head_size
        info = ov.op.util.VariableInfo()
        info.variable_id = f"past_key_values.{attention.layer}.{kind}present.{attention.layer}.{kind}"
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        variable = ov.op.util.Variable(info)
        empty = ops.broadcast(np.float32(0), ops.concat([self._batch, _integers(kv_heads, 0, size)], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), self._beams, 0), new], 2)
        self.sinks.append(ops.assign(whole, variable))
        if kv_heads == attention.heads:
            return whole
        group = _integers(1, 1, attention.heads // kv_heads, 1, 1)
        copies = ops.broadcast(ops.unsqueeze(whole, 2), group, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(copies, [0, attention.heads, -1, size], special_zero=True)


def _causal_bias(mask: ov.Node, ids: ov.Node) -> ov.Node:
    """`[batch, 1, tokens, all tokens]`: 0 where a token may look, and very low elsewhere."""
    total, count = (ops.gather(ops.shape_of(x), 1, 0) for x in (mask, ids))
    keys = ops.range(np.int64(0), total, np.int64(1), ov.Type.i64)
    queries = ops.range(ops.subtract(total, count), total, np.int64(1), ov.Type.i64)
    earlier = ops.less_equal(keys, ops.unsqueeze(queries, 1))
    present = ops.unsqueeze(ops.not_equal(mask, np.int64(0)), [1, 2])
    return ops.select(ops.logical_and(earlier, present), np.float32(0), np.float32(np.finfo(np.float16).min))


def _parameter(name: str, shape: list[int], dtype: type) -> ov.Node:
    parameter = ops.parameter(shape, dtype, name=name)
    parameter.output(0).get_tensor().set_names({name})
    return parameter


def _scalar(value: float) -> ov.Node:
    return ops.constant(np.full((1, 1, 1), value, np.float32))


def _integers(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))
