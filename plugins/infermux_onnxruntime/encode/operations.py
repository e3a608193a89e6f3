"""An encoder's operations as ONNX nodes. Values are `[1, tokens, width]`, with the texts end to end."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from infermux.plugin import (
    SELF_ATTENTION_FIELDS,
    Encoder,
    EncoderArchitecture,
    Floats,
    SelfAttention,
    require_handled,
)
from infermux_onnxruntime.convert.matrices import Recipe
from infermux_onnxruntime.convert.operations import OnnxOperations
from infermux_onnxruntime.convert.writer import GraphWriter
from infermux_onnxruntime.encode.attention import SelfAttentionWriter


def write_encoder(architecture: EncoderArchitecture, path: Path, recipe: Recipe) -> None:
    with path.with_name(f"{path.name}.data").open("wb") as data:
        graph = GraphWriter(data)
        states = graph.cast(architecture.build(_EncoderOperations(graph, architecture, recipe)), np.float32)
        graph.output(states, "states", ["batch", "tokens", architecture.width], np.float32)
    graph.fuse_residual_norms()
    graph.save(path)


class _EncoderOperations(OnnxOperations):
    def __init__(self, graph: GraphWriter, architecture: EncoderArchitecture, recipe: Recipe) -> None:
        super().__init__(graph, architecture, recipe)
        # The rotation refuses more tokens than its tables have rows, even those of several texts.
        rows = max(architecture.max_positions, Encoder.batch_tokens)
        self._self_attention = SelfAttentionWriter(graph, recipe, rows, self.norm)

    def position_embedding(self, table: Floats) -> ir.Value:
        return self._look_up(table, "position_ids")

    def type_embedding(self, table: Floats) -> ir.Value:
        return self._look_up(table, "token_type_ids")

    def self_attention(self, qkv: ir.Value, attention: SelfAttention) -> ir.Value:
        require_handled(attention, SELF_ATTENTION_FIELDS, "onnxruntime")
        return self._self_attention.write_tiled(qkv, attention)

    def _look_up(self, table: Floats, name: str) -> ir.Value:
        return self._graph.op(
            "Gather", self._floats(table), self._graph.input(name, ["batch", "tokens"], np.int64)
        )
