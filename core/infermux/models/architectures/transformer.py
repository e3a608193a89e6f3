"""A blueprint and its checkpoint, written in the contract's operations."""

from typing import TypeVar

import numpy as np

from infermux.contract.operations import Activation, Attention, Linear, Norm, Operations
from infermux.models.architectures.blueprint import Blueprint, Projection
from infermux.models.architectures.sensitivity import sensitive_matrices
from infermux.models.checkpoint import Checkpoint

T = TypeVar("T")


class Transformer:
    """The residual stream is kept divided by `embedding_scale`, and the norms around it make up for that.

    So a tied table serves as it is at both ends, and Gemma's large activations fit in float16.
    """

    def __init__(self, blueprint: Blueprint, checkpoint: Checkpoint, lora_ranks: tuple[int, ...]) -> None:
        self._blueprint = blueprint
        self._checkpoint = checkpoint
        self._lora_ranks = lora_ranks
        self._sensitive = sensitive_matrices(blueprint)
        self.vocab_size = blueprint.vocab_size
        self.max_positions = blueprint.max_positions

    def build(self, operations: Operations[T]) -> T:
        blueprint = self._blueprint
        table = self._table(f"{blueprint.body}.embed_tokens")
        x = operations.embedding(table.weight)
        if blueprint.sees_images:
            x = operations.replace_rows(x)
        for index in range(len(blueprint.layers)):
            x = self._layer(operations, x, index)
        head = table if blueprint.tied_embeddings else self._table(blueprint.head)
        self._checkpoint.require_all_used(f"{blueprint.body}.layers.")
        return operations.linear(operations.norm(x, self._input_norm(f"{blueprint.body}.norm")), head)

    def _layer(self, operations: Operations[T], x: T, index: int) -> T:
        blueprint = self._blueprint
        name, projections = blueprint.layer_name(index), blueprint.projections(index)

        def join(x: T, y: T, norm: str) -> T:
            if blueprint.output_norms:
                y = operations.norm(y, self._norm(f"{name}.{norm}", gain=1 / blueprint.embedding_scale))
            return operations.add(x, y)

        y = operations.norm(x, self._input_norm(f"{name}.input_layernorm"))
        y = operations.linear(y, self._linear(projections.qkv))
        y = operations.attention(y, self._attention(index))
        if index == len(blueprint.layers) - 1:  # No later attention needs the other rows.
            x, y = operations.wanted_rows(x), operations.wanted_rows(y)
        y = operations.linear(y, self._linear(projections.output))
        x = join(x, y, "post_attention_layernorm")

        norm = "pre_feedforward_layernorm" if blueprint.output_norms else "post_attention_layernorm"
        y = operations.norm(x, self._input_norm(f"{name}.{norm}"))
        y = operations.linear(y, self._linear(projections.gate_up))
        y = operations.activation(y, Activation(function=blueprint.activation, size=projections.down.inputs))
        y = operations.linear(y, self._linear(projections.down))
        return join(x, y, "post_feedforward_layernorm")

    def _attention(self, index: int) -> Attention:
        blueprint, layer = self._blueprint, self._blueprint.layers[index]

        def head_norm(name: str) -> Norm | None:
            name = f"{blueprint.layer_name(index)}.self_attn.{name}"
            return self._norm(name, size=blueprint.head_size) if blueprint.query_key_norms else None

        return Attention(
            layer=index,
            heads=blueprint.heads,
            kv_heads=blueprint.kv_heads,
            head_size=blueprint.head_size,
            scale=blueprint.attention_scale,
            rope_frequencies=layer.rope.frequencies,
            rotary_size=layer.rope.size,
            rope_scale=layer.rope.scale,
            long_rope_frequencies=layer.rope.long_frequencies,
            window=layer.window,
            query_norm=head_norm("q_norm"),
            key_norm=head_norm("k_norm"),
        )

    def _table(self, module: str) -> Linear:
        rows = [(f"{module}.weight", self.vocab_size)]
        return Linear(weight=self._checkpoint.matrix(rows, self._blueprint.hidden_size, sensitive=True))

    def _linear(self, projection: Projection) -> Linear:
        checkpoint, modules = self._checkpoint, projection.modules
        biases = [checkpoint.vector(f"{name}.bias", modules[name]) for name in modules if projection.biased]
        return Linear(
            weight=checkpoint.matrix(
                projection.weights, projection.inputs, sensitive=projection.name in self._sensitive
            ),
            bias=np.concatenate(biases) if biases else None,
            lora_rank=projection.lora_rank(self._lora_ranks),
        )

    def _input_norm(self, name: str) -> Norm:
        return self._norm(name, input_gain=1 / self._blueprint.embedding_scale)

    def _norm(self, name: str, *, size: int | None = None, gain: float = 1, input_gain: float = 1) -> Norm:
        blueprint = self._blueprint
        weight = self._checkpoint.vector(f"{name}.weight", size or blueprint.hidden_size)
        return Norm(
            weight=(weight + np.float32(blueprint.norm_offset)) * np.float32(gain),
            epsilon=blueprint.norm_epsilon * input_gain**2,
        )
