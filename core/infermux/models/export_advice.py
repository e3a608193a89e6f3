"""The way forward for a checkpoint that cannot be converted."""

from collections.abc import Mapping
from typing import Any, Literal

# The model types that optimum-onnx 0.1 and optimum-intel 2.2 export as decoders with a plain KV cache.
_BOTH = {"arcee", "bloom", "codegen", "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "glm", "gpt2"}
_BOTH |= {"gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "granite", "llama", "mistral", "mpt", "olmo", "olmo2"}
_BOTH |= {"opt", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm"}
_EXPORTED = {
    "onnx": _BOTH | {"helium", "nemotron"},
    "openvino": _BOTH
    | {"biogpt", "cohere2", "exaone4", "glm4", "granitemoe", "mixtral", "persimmon", "phimoe", "qwen2_moe"}
    | {"starcoder2", "xglm"},
}


def export_advice(name: str, config: Mapping[str, Any], target: Literal["onnx", "openvino"]) -> str:
    """A remedy for `require_convertible`: optimum's command, where optimum can export that model."""
    if config.get("quantization_config"):
        return "Load the checkpoint that it was quantised from, or a GGUF file."
    if str(config.get("model_type")) not in _EXPORTED[target]:
        return "Choose another model, or install a plugin that adds this one's family."
    export = f"optimum-cli export {target} -m {name} --task text-generation-with-past OUT"
    return f"Export it, and load the folder OUT: {export}"
