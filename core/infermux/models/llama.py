"""The Llama architecture."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

import attrs
import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.operations import Activation, Attention, Linear, Norm, Operations
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint
from infermux.models.rope import rope_frequencies

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class LlamaConfig:
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    rope_frequencies: Floats
    norm_epsilon: float
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ModelError(f"hidden_act '{config['hidden_act']}' in config.json is not supported")
        if config.get("quantization_config"):
            raise ModelError("quantization_config in config.json is not supported")
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return cls(
            vocab_size=config["vocab_size"],
            max_positions=config.get("max_position_embeddings", 2048),
            layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            rope_frequencies=rope_frequencies(config, head_size),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_embeddings=config.get("tie_word_embeddings", False),
            attention_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


class Llama:
    def __init__(self, config: LlamaConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_positions

    def build(self, operations: Operations[T]) -> T:
        config = self._config
        table = self._linear({"model.embed_tokens": config.vocab_size}, config.hidden_size, sensitive=True)
        x = operations.embedding(table.weight)
        for layer in range(config.layers):
            x = self._layer(operations, x, layer)
        head = table
        if not config.tied_embeddings:
            head = self._linear({"lm_head": config.vocab_size}, config.hidden_size, sensitive=True)
        return operations.linear(operations.norm(x, self._norm("model.norm")), head)

    def _layer(self, operations: Operations[T], x: T, layer: int) -> T:
        config = self._config
        name = f"model.layers.{layer}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        # The first and last layers suffer most from rounding.
        outer = min(layer, config.layers - 1 - layer) < config.layers // 10

        def linear(x: T, inputs: int, part: str, **outputs: int) -> T:
            parts = {f"{name}.{part}.{projection}": size for projection, size in outputs.items()}
            biased = config.mlp_bias if part == "mlp" else config.attention_bias
            sensitive = outer or "v_proj" in outputs
            return operations.linear(x, self._linear(parts, inputs, biased=biased, sensitive=sensitive))

        attention = Attention(
            layer=layer,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            scale=config.head_size**-0.5,
            rope_frequencies=config.rope_frequencies,
        )
        y = operations.norm(x, self._norm(f"{name}.input_layernorm"))
        y = linear(y, hidden, "self_attn", q_proj=queries, k_proj=keys, v_proj=keys)
        y = operations.attention(y, attention)
        if layer == config.layers - 1:  # No later attention needs the other rows.
            x, y = operations.wanted_rows(x), operations.wanted_rows(y)
        x = operations.add(x, linear(y, queries, "self_attn", o_proj=hidden))

        y = operations.norm(x, self._norm(f"{name}.post_attention_layernorm"))
        y = linear(y, hidden, "mlp", gate_proj=inner, up_proj=inner)
        y = operations.activation(y, Activation(function="silu", size=inner))
        return operations.add(x, linear(y, inner, "mlp", down_proj=hidden))

    def _linear(
        self, parts: Mapping[str, int], inputs: int, *, biased: bool = False, sensitive: bool = False
    ) -> Linear:
        checkpoint = self._checkpoint
        weights = [(f"{name}.weight", size) for name, size in parts.items()]
        biases = [checkpoint.vector(f"{name}.bias", size) for name, size in parts.items() if biased]
        return Linear(
            weight=checkpoint.matrix(weights, inputs, sensitive=sensitive),
            bias=np.concatenate(biases) if biases else None,
        )

    def _norm(self, name: str) -> Norm:
        weight = self._checkpoint.vector(f"{name}.weight", self._config.hidden_size)
        return Norm(weight=weight, epsilon=self._config.norm_epsilon)
