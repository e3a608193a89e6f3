"""gpt-oss, whose checkpoints transpose their experts and let gate and up take turns."""

from typing import Any

import numpy as np

from infermux.contract.model.graph import Tensor
from infermux.models.gguf.translation import Place, Translation


class GptOss(Translation):
    model_type = "gpt_oss"
    has_experts = True
    renames = (
        ("post_attention_layernorm.weight", "post_attention_norm.weight"),
        ("self_attn.sinks", "attn_sinks.weight"),
        ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    )

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "layer_types": self.window_types(usual_period=2),
            "sliding_window": self.count("attention.sliding_window"),
            "intermediate_size": self.count("expert_feed_forward_length"),
            "num_local_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
        }

    def place_in_layer(self, tensor: Tensor, block: str, part: str) -> Place:
        experts, size = self.count("expert_count"), self.count("expert_feed_forward_length")
        both = (f"{block}ffn_gate_exps", f"{block}ffn_up_exps")
        match part:
            case "mlp.experts.down_proj":
                shape = (experts, tensor.shape[2], size)
                return Place(sources=(f"{block}ffn_down_exps.weight",), shape=shape, is_transposed=True)
            case "mlp.experts.gate_up_proj":
                return Place(
                    sources=tuple(f"{name}.weight" for name in both),
                    rows=np.arange(2 * experts * size).reshape(2, -1).T.reshape(-1),
                    shape=(experts, size, tensor.shape[1]),
                    is_transposed=True,
                )
            case "mlp.experts.gate_up_proj_bias":
                sources = tuple(f"{name}.bias" for name in both)
                return Place(sources=sources, shape=(experts, size), undo=lambda x: x.reshape(2, -1).T)
        return super().place_in_layer(tensor, block, part)
