"""LFM2 and LFM3."""

from typing import Any

from infermux.contract.model.graph import Tensor
from infermux.models.gguf.translation import FULL, Place, Translation


class Lfm2(Translation):
    model_type = "lfm2"

    def config(self) -> dict[str, Any]:
        kinds = zip(self._attention_types(), self.attending_layers(), strict=True)
        return super().config() | {
            "layer_types": [kind if attends else "conv" for kind, attends in kinds],
            "norm_eps": self.get("attention.layer_norm_rms_epsilon"),
            "conv_L_cache": self.count("shortconv.l_cache"),
            "block_auto_adjust_ff_dim": False,
        }

    def _attention_types(self) -> list[str]:
        return [FULL] * self.layers


class Lfm3(Lfm2):
    model_type = "lfm3"
    named_like = "lfm2"
    renames = (
        ("post_operator_norm.weight", "post_attention_norm.weight"),
        ("post_ffn_norm.weight", "post_ffw_norm.weight"),
        ("self_attn.g_proj.weight", "attn_gate.weight"),
    )

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "sliding_window": self.count("attention.sliding_window"),
            "rope_parameters": self.rope_by_layer_type(),
            "use_sandwich_norm": self.has("blk.0.post_attention_norm.weight"),
        }

    def place(self, tensor: Tensor) -> Place:
        is_last_norm = tensor.name == "model.embedding_norm.weight"
        return Place(sources=("output_norm.weight",)) if is_last_norm else super().place(tensor)

    def _attention_types(self) -> list[str]:
        return self.window_types(usual_period=1)
