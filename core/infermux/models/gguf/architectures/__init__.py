"""llama.cpp's architectures that are our families, each with what sets it apart in a GGUF file."""

from infermux.contract.errors import ModelError
from infermux.models.gguf.architectures import gemma, gpt_oss, granite, lfm, llama, qwen
from infermux.models.gguf.blocks import is_readable
from infermux.models.gguf.header import Header
from infermux.models.gguf.translation import Translation

_ARCHITECTURES: dict[str, type[Translation]] = {
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitehybrid": granite.GraniteHybrid,
    "lfm2": lfm.Lfm2,
    "lfm3": lfm.Lfm3,
    "llama": llama.Llama,
    "mistral3": llama.Mistral3,
    "phi3": llama.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen35": qwen.Qwen35,
    "qwen35moe": qwen.Qwen35Moe,
    "qwen3moe": qwen.Qwen3Moe,
    "smollm3": llama.SmolLM3,
}


def translate(header: Header) -> Translation:
    """A `ModelError` gives only the cause, as a clause."""
    if header.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"its architecture is {header.architecture!r:.40}, and those that are converted are "
            f"{', '.join(_ARCHITECTURES)}"
        )
    if any(".hadamard." in key for key in header.metadata):
        raise ModelError("its weights are rotated by a Hadamard matrix")
    for name, tensor in header.tensors.items():
        if not is_readable(tensor.type):
            kind = f"unknown type {tensor.type_number}" if tensor.type is None else f"type {tensor.type.name}"
            raise ModelError(f"its tensor {name!r:.80} has the {kind}, which the gguf package does not read")
    return _ARCHITECTURES[header.architecture](header)
