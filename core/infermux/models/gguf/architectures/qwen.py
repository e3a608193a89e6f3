"""Qwen2, Qwen3 and Qwen3.5, with or without experts."""

from typing import Any

import attrs
import numpy as np

from infermux.contract.model.graph import Tensor
from infermux.models.gguf.translation import FULL, LINEAR, Order, Place, Translation, less_one, log_rates


class Qwen2(Translation):
    model_type = "qwen2"


class Qwen3(Translation):
    model_type = "qwen3"


class Qwen3Moe(Translation):
    model_type = "qwen3_moe"
    has_experts = True

    def config(self) -> dict[str, Any]:
        return super().config() | _experts(self) | {"norm_topk_prob": True}


class Qwen35(Translation):
    model_type = "qwen3_5_text"
    renames = (
        ("post_attention_layernorm.weight", "post_attention_norm.weight"),
        ("linear_attn.A_log", "ssm_a"),
        ("linear_attn.dt_bias", "ssm_dt.bias"),
    )

    def config(self) -> dict[str, Any]:
        period, heads = self.count("full_attention_interval", 4), self.count("ssm.time_step_rank")
        recurrent = self.get("attention.recurrent_layers") or [(i + 1) % period for i in range(self.layers)]
        return super().config() | {
            "layer_types": [LINEAR if is_recurrent else FULL for is_recurrent in recurrent[: self.layers]],
            "linear_conv_kernel_dim": self.count("ssm.conv_kernel"),
            "linear_num_key_heads": self.count("ssm.group_count"),
            "linear_key_head_dim": self.count("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": self.count("ssm.inner_size") // heads,
        }

    def place(self, tensor: Tensor) -> Place:
        is_shifted = tensor.name.endswith("norm.weight") and "linear_attn" not in tensor.name
        place = super().place(tensor)
        return attrs.evolve(place, undo=less_one) if is_shifted else place

    def place_in_layer(self, tensor: Tensor, block: str, part: str) -> Place:
        place = super().place_in_layer(tensor, block, part)
        if not part.startswith("linear_attn."):
            return place
        heads, values = self.count("ssm.time_step_rank"), self.count("ssm.inner_size")
        keys = 2 * self.count("ssm.group_count") * self.count("ssm.state_size")
        by_head, by_value = self._value_order(heads), self._value_order(values)
        qkv = np.concatenate([np.arange(keys), keys + by_value])

        def projection(rows: Order, merged: str, start: int, total: int) -> Place:
            """Newer files hold two projections in one tensor."""
            if not self.has(source := f"{block}{merged}.weight"):
                return attrs.evolve(place, rows=rows)
            return Place(sources=(source,), rows=start + rows, shape=(total, tensor.shape[1]))

        match part.split(".")[1]:
            case "in_proj_qkv":
                return projection(qkv, "attn_qkv_gate", 0, keys + 2 * values)
            case "in_proj_z":
                return projection(by_value, "attn_qkv_gate", keys + values, keys + 2 * values)
            case "in_proj_b":
                return projection(by_head, "ssm_beta_alpha", 0, 2 * heads)
            case "in_proj_a":
                return projection(by_head, "ssm_beta_alpha", heads, 2 * heads)
            case "conv1d":
                return attrs.evolve(place, rows=qkv)
            case "A_log":
                return attrs.evolve(place, rows=by_head, undo=log_rates)
            case "dt_bias":
                return attrs.evolve(place, rows=by_head)
            case "out_proj":
                return attrs.evolve(place, columns=by_value)
        return place

    def _value_order(self, width: int) -> Order:
        """transformers keeps a key head's value heads together. llama.cpp deals them out in turn."""
        key_heads, heads = self.count("ssm.group_count"), self.count("ssm.time_step_rank")
        return np.arange(width).reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(-1)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    has_experts = True

    def config(self) -> dict[str, Any]:
        shared = {"shared_expert_intermediate_size": self.count("expert_shared_feed_forward_length")}
        return super().config() | _experts(self) | shared


def _experts(model: Translation) -> dict[str, Any]:
    return {
        "num_experts": model.count("expert_count"),
        "num_experts_per_tok": model.count("expert_used_count"),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
    }
