"""An encoder's operations as OpenVINO nodes. Values are `[texts, longest, width]`, padded at the end."""

import numpy as np

from infermux.plugin import SELF_ATTENTION_FIELDS, EncoderArchitecture, Floats, SelfAttention, require_handled
from infermux_openvino.convert.attention import AttentionLayers, split_heads
from infermux_openvino.convert.matrices import MatrixStore
from infermux_openvino.convert.operations import OpenVINOOperations
from infermux_openvino.convert.spreading import IS_SPREAD
from infermux_openvino.decode.inputs import parameter
from infermux_openvino.runtime import ops, ov

# Half of float16's lowest, since padding may be hidden twice.
_HIDDEN = np.finfo(np.float16).min / np.float32(2)


def build_encoder(architecture: EncoderArchitecture, store: MatrixStore) -> ov.Model:
    """It takes the tokens, their types, the mask of what is no padding, and `[1, longest]` positions."""
    operations = _EncoderOperations(store)
    states = architecture.build(operations)
    model = ov.Model([ops.result(states)], operations.inputs + store.file.parameters, "encoder")
    if store.spreads:
        model.set_rt_info(True, IS_SPREAD)
    return model


class _SelfAttentionLayers(AttentionLayers):
    def __init__(self, ids: ov.Node) -> None:
        super().__init__(ids)
        self.inputs = [self._mask, self.positions]
        is_token = ops.unsqueeze(ops.not_equal(self._mask, np.int64(0)), [1, 2])
        self._padding = ops.select(is_token, np.float32(0), _HIDDEN)
        self._by_table: dict[bytes, ov.Node] = {}

    def attend_within(self, qkv: ov.Output, attention: SelfAttention) -> ov.Output:
        size, counts = attention.head_size, [attention.heads, attention.kv_heads, attention.kv_heads]
        parts = ops.variadic_split(qkv, -1, [count * size for count in counts]).outputs()
        queries, keys, values = map(
            split_heads, parts, counts, (attention.query_norm, attention.key_norm, None)
        )
        queries, keys = self._rotate(queries, attention), self._rotate(keys, attention)
        if (group := attention.heads // attention.kv_heads) > 1:
            keys, values = (ops.gather(x, np.arange(attention.heads) // group, 1) for x in (keys, values))
        # Spelt out, which OpenVINO fuses into a kernel that holds only some of the scores at a time.
        scores = ops.matmul(ops.multiply(queries, np.float32(attention.scale)), keys, False, True)
        mixed = ops.matmul(ops.softmax(ops.add(scores, self._bias_of(attention)), 3), values, False, False)
        return ops.reshape(
            ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, attention.heads * size], special_zero=True
        ).output(0)

    def _bias_of(self, attention: SelfAttention) -> ov.Node:
        table = attention.bias_by_distance(float(_HIDDEN))
        if not table.any():
            return self._padding
        if (key := table.tobytes()) not in self._by_table:
            reach, positions = table.shape[1] // 2, ops.convert(self.positions, ov.Type.i32)
            distances = ops.subtract(positions, ops.transpose(positions, [1, 0]))
            places = ops.add(ops.clamp(distances, -reach, reach), np.int32(reach))
            bias = ops.gather(ops.constant(table[None]), places, 2)
            # Padding comes last, where no token of a causal model looks.
            self._by_table[key] = bias if attention.is_causal else ops.add(bias, self._padding)
        return self._by_table[key]


class _EncoderOperations(OpenVINOOperations):
    def __init__(self, store: MatrixStore) -> None:
        super().__init__(store)
        self._types = parameter("token_type_ids", [-1, -1], np.int64)
        self._layers = _SelfAttentionLayers(self._ids)
        self.inputs = [self._ids, self._types, *self._layers.inputs]

    def position_embedding(self, table: Floats) -> ov.Output:
        return ops.gather(ops.constant(table), self._layers.positions, 0).output(0)

    def type_embedding(self, table: Floats) -> ov.Output:
        return ops.gather(ops.constant(table), self._types, 0).output(0)

    def self_attention(self, qkv: ov.Output, attention: SelfAttention) -> ov.Output:
        require_handled(attention, SELF_ATTENTION_FIELDS, "openvino")
        return self._layers.attend_within(qkv, attention)
