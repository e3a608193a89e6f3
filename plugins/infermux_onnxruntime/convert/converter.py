"""Converts a checkpoint to ONNX, once."""

from pathlib import Path

from infermux.plugin import (
    Architecture,
    LoadRequest,
    choose_kv_cache_type,
    convert_checkpoint,
    require_activations,
)
from infermux_onnxruntime.decode.interface import save_interface
from infermux_onnxruntime.devices.discovery import provider_for
from infermux_onnxruntime.runtime import ort

MODEL_FILE = "model.onnx"


def convert(request: LoadRequest) -> Path:
    weights = request.weights
    available = provider_for(request).activations(weights)
    require_activations(request, weights, available)
    activations = request.settings.activation_data_type.replace("default", available[0])
    on_gpu, float_type = request.device.kind == "gpu", "float16" if activations == "float16" else "float32"
    cache_type = choose_kv_cache_type(request, (float_type,) if on_gpu else ("float32", "float16"))

    def write(architecture: Architecture, folder: Path) -> None:
        # onnx-ir is slow to import.
        from infermux_onnxruntime.convert.matrices import Recipe
        from infermux_onnxruntime.convert.operations import write_model
        from infermux_onnxruntime.convert.stored_blocks import keeps

        may_spread = weights == activations == "int8" and not any(map(keeps, architecture.block_formats))
        spread = architecture.spread() if may_spread else None
        recipe = Recipe(
            weights=weights,
            activations=activations,
            on_gpu=on_gpu,
            is_spread=bool(spread),
            cache_type=None if cache_type == float_type else cache_type,
        )
        write_model(spread or architecture, folder / MODEL_FILE, recipe)
        save_interface(folder / MODEL_FILE, request.model)

    key = {"weights": weights, "activations": activations, "cache": cache_type, "runtime": ort.__version__}
    return convert_checkpoint(request, key, write)
