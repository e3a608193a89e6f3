"""Granite 3, and Granite 4 with or without Mamba 2 layers."""

from typing import Any

from infermux.contract.errors import ModelError
from infermux.contract.model.graph import Tensor
from infermux.models.gguf.translation import FULL, LINEAR, Place, Translation, log_rates


class Granite(Translation):
    """Also Granite 4, where every layer is attention."""

    model_type = "granite"
    interleaves_heads = True

    def config(self) -> dict[str, Any]:
        if max(self.get("deepstack_mapping") or [-1]) >= 0:
            raise ModelError("granite is converted only without a vision encoder")
        if not self._rotates and self.model_type == "granite":
            raise ModelError("granite is converted only with rope")
        return super().config() | {
            "embedding_multiplier": self.get("embedding_scale") or 1,
            "attention_multiplier": self.get("attention.scale") or self.head_size**-0.5,
            "residual_multiplier": self.get("residual_scale") or 1,
            "logits_scaling": self.get("logit_scale") or 1,
        }

    @property
    def _rotates(self) -> bool:
        return self.get("rope.scaling.finetuned") is not False


class GraniteHybrid(Granite):
    model_type = "granitemoehybrid"
    has_experts = True
    renames = (
        ("mamba.A_log", "ssm_a"),
        ("mamba.D", "ssm_d"),
        ("mamba.dt_bias", "ssm_dt.bias"),
        ("block_sparse_moe.router.weight", "ffn_gate_inp.weight"),
    )

    def config(self) -> dict[str, Any]:
        config, experts = super().config(), self.get("expert_count", 0)
        shared = self.get("expert_shared_feed_forward_length") or config["intermediate_size"]
        return config | {
            "layer_types": [FULL if attends else LINEAR for attends in self.attending_layers()],
            "position_embedding_type": "rope" if self._rotates else "nope",
            "attention_bias": any(name.endswith("attn_output.bias") for name in self.header.tensors),
            "num_local_experts": experts,
            "num_experts_per_tok": self.get("expert_used_count"),
            "shared_intermediate_size": shared,
            "mamba_expand": self.count("ssm.inner_size") // config["hidden_size"],
            "mamba_n_heads": self.count("ssm.time_step_rank"),
            "mamba_n_groups": self.count("ssm.group_count"),
            "mamba_d_state": self.count("ssm.state_size"),
            "mamba_d_conv": self.count("ssm.conv_kernel"),
            "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in self.header.tensors),
        }

    def place_in_layer(self, tensor: Tensor, block: str, part: str) -> Place:
        place, shared = super().place_in_layer(tensor, block, part), "_shexp" * bool(self.get("expert_count"))
        match part:
            case "shared_mlp.input_linear.weight":
                return Place(sources=(f"{block}ffn_gate{shared}.weight", f"{block}ffn_up{shared}.weight"))
            case "shared_mlp.output_linear.weight":
                return Place(sources=(f"{block}ffn_down{shared}.weight",))
            case "mamba.A_log":
                return Place(sources=place.sources, undo=log_rates)
            case "mamba.norm.weight":
                groups = self.count("ssm.group_count")
                return Place(sources=place.sources, shape=(groups, tensor.shape[0] // groups))
        return place
