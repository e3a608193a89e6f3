"""The text models of Gemma 3 and Gemma 4."""

from typing import Any

import attrs

from infermux.contract.model.graph import Tensor
from infermux.models.gguf.translation import FULL, SLIDING, Place, Translation, less_one

_LAYER_TABLE = "per_layer_token_embd.weight"


class Gemma3(Translation):
    model_type = "gemma3_text"
    # The files leave out the scale of attention, which differs only in the model of 27 billion weights.
    _LAYERS_OF_27B = 62

    def config(self) -> dict[str, Any]:
        config, window = super().config(), self.get("attention.sliding_window")
        shared_out = config["hidden_size"] // config["num_attention_heads"]
        return config | {
            "sliding_window": window,
            "layer_types": self.window_types(usual_period=6) if window else [FULL] * self.layers,
            "query_pre_attn_scalar": shared_out if self.layers == self._LAYERS_OF_27B else self.head_size,
            "rope_parameters": self.rope_by_layer_type(),
        }

    def place(self, tensor: Tensor) -> Place:
        place = super().place(tensor)
        return attrs.evolve(place, undo=less_one) if tensor.name.endswith("norm.weight") else place


class Gemma4(Translation):
    model_type = "gemma4_text"
    has_experts = True
    renames = (
        ("layer_scalar", "layer_output_scale.weight"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("router.per_expert_scale", "ffn_down_exps.scale"),
    )

    def config(self) -> dict[str, Any]:
        kinds, widths = self.window_types(usual_period=6), self.per_layer("feed_forward_length")
        sizes = {FULL: self.head_size, SLIDING: self.count("attention.key_length_swa")}
        own_heads = zip(kinds, self.per_layer("attention.head_count_kv"), strict=True)
        first_full = f"blk.{kinds.index(FULL)}"
        return super().config() | {
            "layer_types": kinds,
            "per_layer_config": {
                str(index): {"head_dim": sizes[kind], "num_key_value_heads": heads}
                for index, (kind, heads) in enumerate(own_heads)
            },
            "attention_k_eq_v": self.has(f"{first_full}.attn_k.weight")
            and not self.has(f"{first_full}.attn_v.weight"),
            "sliding_window": self.count("attention.sliding_window"),
            "rope_parameters": self.rope_by_layer_type(),
            "num_kv_shared_layers": self.get("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": self.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": self.shape(_LAYER_TABLE)[0] if self.has(_LAYER_TABLE) else None,
            "enable_moe_block": bool(self.get("expert_count")),
            "num_experts": self.get("expert_count"),
            "top_k_experts": self.get("expert_used_count"),
            "moe_intermediate_size": self.get("expert_feed_forward_length"),
        }

    def skips(self, name: str) -> bool:
        """Layers that share an earlier one's keys and values may still hold weights for their own."""
        first_shared = self.layers - self.get("attention.shared_kv_layers", 0)
        unread = (f"blk.{index}.attn_{part}" for index in range(first_shared, self.layers) for part in "kv")
        return name.startswith(tuple(unread)) or super().skips(name)
