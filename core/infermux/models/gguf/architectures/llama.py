"""Llama, and the models that differ from it in a key or two."""

from typing import Any

from infermux.models.gguf.translation import Translation


class Llama(Translation):
    """Also Mistral, and the text model of SmolVLM."""

    model_type = "llama"
    interleaves_heads = True


class Mistral3(Llama):
    model_type = "ministral3"

    def rope(self) -> dict[str, Any]:
        return super().rope() | {
            "llama_4_scaling_beta": self.get("attention.temperature_scale"),
            "original_max_position_embeddings": self.trained_length,
        }


class SmolLM3(Llama):
    model_type = "smollm3"

    def config(self) -> dict[str, Any]:
        return super().config() | {"no_rope_layers": self.get("attention.rope_pattern")}


class Phi3(Translation):
    model_type = "phi3"

    def config(self) -> dict[str, Any]:
        return super().config() | {"sliding_window": self.get("attention.sliding_window") or None}
