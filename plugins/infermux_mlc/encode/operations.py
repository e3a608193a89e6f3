"""An encoder's operations, recorded as a `Program`."""

import numpy as np

from infermux.plugin import (
    SELF_ATTENTION_FIELDS,
    EncoderArchitecture,
    Floats,
    SelfAttention,
    UnsupportedFeatureError,
    require_handled,
)
from infermux_mlc.convert.operations import Recorder, Write
from infermux_mlc.format.program import BLOCK, Format, Heads, Node, Program


def record_encoder(architecture: EncoderArchitecture, weights: Format, write: Write) -> Program:
    recorder = _EncoderRecorder(weights, "cpu", write)
    architecture.build(recorder)
    if len(recorder.heads) != 1:
        raise UnsupportedFeatureError(
            "On mlc, all layers must have the same attention heads. Choose another backend."
        )
    return Program(layout="cpu", heads=recorder.heads.pop(), nodes=tuple(recorder.nodes))


class _EncoderRecorder(Recorder):
    def position_embedding(self, table: Floats) -> int:
        return self._add(Node(operation="position_embedding", width=table.shape[1]), table.ravel())

    def type_embedding(self, table: Floats) -> int:
        return self._add(Node(operation="type_embedding", width=table.shape[1]), table.ravel())

    def self_attention(self, qkv: int, attention: SelfAttention) -> int:
        require_handled(attention, SELF_ATTENTION_FIELDS, "mlc")
        self.heads.add(Heads(queries=attention.heads, keys=attention.kv_heads, size=attention.head_size))
        is_prepared = attention.rotates or attention.query_norm is not None
        node = Node(
            operation="causal_self_attention" if attention.is_causal else "self_attention",
            width=attention.heads * attention.head_size,
            inputs=(self._rotate(qkv, attention) if is_prepared else qkv,),
            scale=1.0 if is_prepared else float(attention.scale),
            window=attention.window,
        )
        if attention.distance_bias is None:
            return self._add(node)
        # Reversed and widened, so that one load gives a key's bias for a block of queries.
        return self._add(
            node, np.pad(attention.distance_bias[:, ::-1], [(0, 0), (BLOCK, BLOCK)], "edge").ravel()
        )
