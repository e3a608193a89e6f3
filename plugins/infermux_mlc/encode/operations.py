"""An encoder's operations, recorded as a `Program`."""

import numpy as np

from infermux.plugin import (
    SELF_ATTENTION_FIELDS,
    EncoderArchitecture,
    Floats,
    SelfAttention,
    require_handled,
)
from infermux_mlc.convert.matrices import Matrices, Write
from infermux_mlc.convert.operations import Recorder
from infermux_mlc.format.program import BLOCK, Format, Node, Program


def record_encoder(architecture: EncoderArchitecture, weights: Format, write: Write) -> Program:
    recorder = _EncoderRecorder(Matrices(weights, "cpu", write, in_panels=True), write)
    architecture.build(recorder)
    return recorder.program("cpu")


class _EncoderRecorder(Recorder):
    def position_embedding(self, table: Floats) -> int:
        return self._add(Node(operation="position_embedding", width=table.shape[1]), table.ravel())

    def type_embedding(self, table: Floats) -> int:
        return self._add(Node(operation="type_embedding", width=table.shape[1]), table.ravel())

    def self_attention(self, qkv: int, attention: SelfAttention) -> int:
        require_handled(attention, SELF_ATTENTION_FIELDS, "mlc")
        is_prepared = attention.rotates or attention.query_norm is not None
        node = Node(
            operation="causal_self_attention" if attention.is_causal else "self_attention",
            width=attention.heads * attention.head_size,
            inputs=(self._rotate(qkv, attention) if is_prepared else qkv,),
            scale=1.0 if is_prepared else float(attention.scale),
            window=attention.window,
            heads=self._own_heads(attention),
        )
        if attention.distance_bias is None:
            return self._add(node)
        # Reversed and widened, so that one load gives a key's bias for a block of queries.
        return self._add(
            node, np.pad(attention.distance_bias[:, ::-1], [(0, 0), (BLOCK, BLOCK)], "edge").ravel()
        )
