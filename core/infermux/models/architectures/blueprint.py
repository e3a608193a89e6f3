"""All that distinguishes one decoder from another, without its weights."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import attrs

from infermux.models.checkpoint import stacked_name
from infermux.models.rope import Rope


@attrs.frozen(kw_only=True)
class Projection:
    """Modules that read the same input, stacked so that one product does for all."""

    #: The number of outputs, by the module's name in the checkpoint.
    modules: Mapping[str, int]
    inputs: int
    biased: bool = False

    @property
    def weights(self) -> list[tuple[str, int]]:
        return [(f"{module}.weight", outputs) for module, outputs in self.modules.items()]

    @property
    def name(self) -> str:
        return stacked_name(name for name, _ in self.weights)

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    def lora_rank(self, supported: tuple[int, ...]) -> int | None:
        """Room for an adapter of the largest supported rank on each module."""
        return max(supported) * len(self.modules) if supported else None


class LayerProjections(NamedTuple):
    qkv: Projection
    output: Projection
    gate_up: Projection
    down: Projection


@attrs.frozen(kw_only=True)
class Layer:
    rope: Rope
    window: int | None = None


@attrs.frozen(kw_only=True)
class Blueprint:
    """The defaults are Llama's."""

    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    layers: tuple[Layer, ...]
    activation: Literal["silu", "gelu_tanh"]
    norm_epsilon: float
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    #: The checkpoint holds `qkv_proj` and `gate_up_proj`, already stacked.
    stacked: bool = False
    query_key_norms: bool = False
    #: Each block's output is normalised too, before it joins the residual stream.
    output_norms: bool = False
    #: Added to every norm's weights.
    norm_offset: float = 0
    #: Multiplies the embeddings. It needs `output_norms`.
    embedding_scale: float = 1
    sees_images: bool = False
    #: The modules' names in the checkpoint.
    body: str = "model"
    head: str = "lm_head"

    def layer_name(self, index: int) -> str:
        return f"{self.body}.layers.{index}"

    def projections(self, index: int) -> LayerProjections:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        gate_up = {"gate_proj": inner, "up_proj": inner}
        if self.stacked:
            qkv, gate_up = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}

        def projection(block: str, outputs: Mapping[str, int], inputs: int, biased: bool) -> Projection:
            modules = {f"{self.layer_name(index)}.{block}.{name}": size for name, size in outputs.items()}
            return Projection(modules=modules, inputs=inputs, biased=biased)

        return LayerProjections(
            qkv=projection("self_attn", qkv, hidden, self.qkv_bias),
            output=projection("self_attn", {"o_proj": hidden}, queries, self.output_bias),
            gate_up=projection("mlp", gate_up, hidden, self.mlp_bias),
            down=projection("mlp", {"down_proj": hidden}, inner, self.mlp_bias),
        )
