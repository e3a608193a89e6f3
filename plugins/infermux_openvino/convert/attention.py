"""Attention in optimum-intel's pattern, which OpenVINO's transformations page and fuse."""

import numpy as np

from infermux.plugin import Attention, Floats, Norm, require_handled
from infermux_openvino.convert.state import Variables
from infermux_openvino.decode.inputs import LONG_CONTEXT, parameter
from infermux_openvino.runtime import NodeFactory, ops, ov

_HANDLED = {"layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm"}
_HANDLED |= {"rope_frequencies", "rotary_size", "rope_scale", "long_rope_frequencies"}
_END = np.iinfo(np.int64).max


def normalize(x: ov.Output, norm: Norm) -> ov.Output:
    require_handled(norm, ("weight", "epsilon"), "openvino")
    ones = (1,) * len(x.get_partial_shape())
    mean = ops.reduce_mean(ops.power(x, np.full(ones, 2, np.float32)), [-1], keep_dims=True)
    root = ops.sqrt(ops.add(mean, np.full(ones, norm.epsilon, np.float32)))
    inverse = ops.divide(np.ones(ones, np.float32), root)
    return ops.multiply(norm.weight.reshape(*ones[1:], -1), ops.multiply(x, inverse)).output(0)


class AttentionLayers:
    """Builds each layer's attention, and shares between them what they have in common."""

    def __init__(self, ids: ov.Node) -> None:
        self._mask = parameter("attention_mask", [-1, -1], np.int64)
        self.positions = parameter("position_ids", [-1, -1], np.int64)
        self.variables = Variables(ids)
        self._long: ov.Node | None = None
        self._ids = ids
        self._waves: dict[object, tuple[ov.Node, ov.Node]] = {}
        self._biases: dict[int | None, ov.Node] = {}
        self.parameters = [self._mask, self.positions, self.variables.beams]
        self._cached: dict[int, tuple[ov.Node, ov.Node]] = {}  # Each layer's keys and values.
        #: Each layer's, or 0 where it has none.
        self.windows: list[int] = []

    def attend(self, qkv: ov.Output, attention: Attention, sinks: Floats | None = None) -> ov.Output:
        require_handled(attention, _HANDLED, "openvino")
        self.windows.append(attention.window or 0)
        size, counts = attention.head_size, [attention.heads, attention.kv_heads, attention.kv_heads]
        parts = ops.variadic_split(qkv, -1, [count * size for count in counts]).outputs()
        norms = (attention.query_norm, attention.key_norm, None)
        queries, keys, values = map(split_heads, parts, counts, norms)
        self._cached[attention.layer] = (
            self._remember(self._rotate(keys, attention), "key", attention),
            self._remember(values, "value", attention),
        )
        return self._mix(queries, attention, sinks)

    def attend_again(self, queries: ov.Output, attention: Attention) -> ov.Output:
        require_handled(attention, _HANDLED, "openvino")
        return self._mix(split_heads(queries, attention.heads, attention.query_norm), attention, None)

    def _mix(self, queries: ov.Node, attention: Attention, sinks: Floats | None) -> ov.Output:
        inputs = [
            self._rotate(queries, attention),
            *(_for_each_query(whole, attention) for whole in self._cached[attention.layer]),
            self._bias(attention.window),
            ops.constant(np.float32(attention.scale)),
            *([] if sinks is None else [ops.constant(sinks.reshape(1, -1, 1, 1))]),
        ]
        # The plain constructor takes no sinks.
        mixed = NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})
        width = attention.heads * attention.head_size
        return ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, width], special_zero=True).output(0)

    def _rotate(self, x: ov.Node, attention: Attention) -> ov.Node:
        long = attention.long_rope_frequencies
        if not attention.rope_frequencies.any() and long is None and attention.rope_scale is None:
            return x
        key = (
            attention.rope_frequencies.tobytes(),
            long is not None and long.tobytes(),
            attention.rope_scale,
        )
        if key not in self._waves:
            self._waves[key] = self._cos_and_sin(attention)
        cos, sin = self._waves[key]
        size = attention.rotary_size or attention.head_size
        turning = x if size == attention.head_size else _part(x, 0, size)
        second = ops.multiply(_part(turning, size // 2, _END), np.full((1, 1, 1, 1), -1, np.float32))
        swapped = ops.concat([second, _part(turning, 0, size // 2)], -1)
        turned = ops.add(ops.multiply(turning, cos), ops.multiply(swapped, sin))
        return turned if turning is x else ops.concat([turned, _part(x, size, _END)], -1)

    def _cos_and_sin(self, attention: Attention) -> tuple[ov.Node, ov.Node]:
        positions = ops.convert(ops.unsqueeze(self.positions, 2), ov.Type.f32)
        frequencies = _for_both_halves(attention.rope_frequencies)
        if attention.long_rope_frequencies is not None:
            if self._long is None:
                self._long = parameter(LONG_CONTEXT, [-1], np.bool_)
                self.parameters.append(self._long)
            is_long = ops.reshape(self._long, ops.shape_of(positions), special_zero=False)
            frequencies = ops.select(is_long, _for_both_halves(attention.long_rope_frequencies), frequencies)
        angles = ops.multiply(positions, frequencies)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if attention.rope_scale is not None:
            cos, sin = (ops.multiply(wave, np.float32(attention.rope_scale)) for wave in (cos, sin))
        return ops.unsqueeze(cos, 1), ops.unsqueeze(sin, 1)

    def _remember(self, new: ov.Node, kind: str, attention: Attention) -> ov.Node:
        """Append to the layer's state, and give all of it."""
        name = f"past_key_values.{attention.layer}.{kind}present.{attention.layer}.{kind}"
        whole = ops.concat([self.variables.read(name, [attention.kv_heads, -1, attention.head_size]), new], 2)
        self.variables.write(name, whole)
        return whole

    def _bias(self, window: int | None) -> ov.Node:
        """`[batch, 1, tokens, all tokens]`: 0 where a token may look, and very low elsewhere."""
        if window not in self._biases:
            total, count = (ops.gather(ops.shape_of(x), 1, 0) for x in (self._mask, self._ids))
            keys = ops.range(np.int64(0), total, np.int64(1), ov.Type.i64)
            queries = ops.range(ops.subtract(total, count), total, np.int64(1), ov.Type.i64)
            present = ops.unsqueeze(ops.not_equal(self._mask, np.int64(0)), [1, 2])
            seen = ops.logical_and(ops.less_equal(keys, ops.unsqueeze(queries, 1)), present)
            if window:  # Counted in the mask, since an NPU's cache has gaps.
                lengths = ops.unsqueeze(ops.cum_sum(self._mask, np.int64(1)), [1, 2])
                distances = ops.subtract(ops.unsqueeze(self.positions, [1, 3]), lengths)
                seen = ops.logical_and(seen, ops.less(distances, np.int64(window - 1)))
            self._biases[window] = ops.select(seen, np.float32(0), np.float32(np.finfo(np.float16).min))
        return self._biases[window]


def split_heads(x: ov.Output, count: int, norm: Norm | None) -> ov.Node:
    """`[batch, heads, tokens, size]`"""
    size = x.get_partial_shape()[-1].get_length() // count
    heads = ops.reshape(x, [0, 0, count, size], special_zero=True).output(0)
    return ops.transpose(normalize(heads, norm) if norm else heads, [0, 2, 1, 3])


def _for_each_query(heads: ov.Node, attention: Attention) -> ov.Node:
    """A copy of each key or value head for each query head that shares it."""
    if attention.kv_heads == attention.heads:
        return heads
    group = np.array([1, 1, attention.heads // attention.kv_heads, 1, 1], np.int64)
    copies = ops.broadcast(ops.unsqueeze(heads, 2), group, broadcast_spec="BIDIRECTIONAL")
    return ops.reshape(copies, [0, attention.heads, -1, attention.head_size], special_zero=True)


def _part(heads: ov.Node, start: int, stop: int) -> ov.Node:
    return ops.slice(heads, [start], [stop], [1], [3])


def _for_both_halves(frequencies: Floats) -> ov.Node:
    return ops.constant(np.tile(frequencies, 2)[None, None])
