"""A blueprint and its checkpoint, written in the contract's operations."""

from typing import TypeVar

import attrs
import numpy as np

from infermux.contract.operations import Activation, Attention, Linear, Matrix, Norm, Operations
from infermux.contract.protocols import Floats
from infermux.models.architectures.blueprint import Blueprint, Projection
from infermux.models.architectures.sensitivity import sensitive_matrices
from infermux.models.checkpoint import Checkpoint
from infermux.models.spreading import spread_weights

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
        x = operations.embedding(self._embeddings(table.weight))
        if blueprint.sees_images:
            x = operations.replace_rows(x)
        for index in range(len(blueprint.layers)):
            x = self._layer(operations, x, index)
        head = table if blueprint.tied_embeddings else self._table(blueprint.head)
        self._checkpoint.require_all_used(f"{blueprint.body}.layers.")
        return self._read(operations, x, f"{blueprint.body}.norm", head)

    def spread(self) -> "Transformer | None":
        # Each of these would meet the stream as it is.
        if self._lora_ranks or self._blueprint.sees_images or self._blueprint.output_norms:
            return None
        return SpreadTransformer(self._blueprint, self._checkpoint, ())

    def _layer(self, operations: Operations[T], x: T, index: int) -> T:
        blueprint = self._blueprint
        name, projections = blueprint.layer_name(index), blueprint.projections(index)

        def join(x: T, y: T, norm: str) -> T:
            if blueprint.output_norms:
                y = operations.norm(y, self._norm(f"{name}.{norm}", gain=1 / blueprint.embedding_scale))
            return operations.add(x, y)

        y = self._read(operations, x, f"{name}.input_layernorm", self._linear(projections.qkv))
        y = operations.attention(y, self._attention(index))
        if index == len(blueprint.layers) - 1:  # No later attention needs the other rows.
            x, y = operations.wanted_rows(x), operations.wanted_rows(y)
        y = operations.linear(y, self._writer(self._linear(projections.output)))
        x = join(x, y, "post_attention_layernorm")

        norm = "pre_feedforward_layernorm" if blueprint.output_norms else "post_attention_layernorm"
        y = self._read(operations, x, f"{name}.{norm}", self._linear(projections.gate_up))
        y = operations.activation(y, Activation(function=blueprint.activation, size=projections.down.inputs))
        y = operations.linear(y, self._writer(self._linear(projections.down)))
        return join(x, y, "post_feedforward_layernorm")

    def _read(self, operations: Operations[T], x: T, norm_name: str, linear: Linear) -> T:
        norm = self._norm(norm_name, input_gain=1 / self._blueprint.embedding_scale)
        norm, linear = self._reader(norm, linear)
        return operations.linear(operations.norm(x, norm), linear)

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

    def _norm(self, name: str, *, size: int | None = None, gain: float = 1, input_gain: float = 1) -> Norm:
        blueprint = self._blueprint
        weight = self._checkpoint.vector(f"{name}.weight", size or blueprint.hidden_size)
        return Norm(
            weight=(weight + np.float32(blueprint.norm_offset)) * np.float32(gain),
            epsilon=blueprint.norm_epsilon * input_gain**2,
        )

    # What meets the residual stream.

    def _embeddings(self, table: Matrix) -> Matrix:
        return table

    def _reader(self, norm: Norm, linear: Linear) -> tuple[Norm, Linear]:
        return norm, linear

    def _writer(self, linear: Linear) -> Linear:
        return linear


class SpreadTransformer(Transformer):
    """The stream is kept times a Hadamard matrix, which costs nothing at run time.

    That leaves each row's length as it is, so a norm still works once its weights are moved into the matrix
    that reads it. The head then differs from the embeddings, even where the checkpoint ties them.
    """

    def _embeddings(self, table: Matrix) -> Matrix:
        return attrs.evolve(table, name=f"{table.name}, spread", load=lambda: spread_weights(table.load()))

    def _reader(self, norm: Norm, linear: Linear) -> tuple[Norm, Linear]:
        def load() -> Floats:
            weights = linear.weight.load()
            weights *= norm.weight
            return spread_weights(weights)

        plain_norm = attrs.evolve(norm, weight=np.ones_like(norm.weight))
        return plain_norm, attrs.evolve(linear, weight=attrs.evolve(linear.weight, load=load))

    def _writer(self, linear: Linear) -> Linear:
        weight = attrs.evolve(linear.weight, load=lambda: spread_weights(linear.weight.load().T).T)
        bias = None if linear.bias is None else spread_weights(linear.bias[None])[0]
        return attrs.evolve(linear, weight=weight, bias=bias)
