"""Converts a checkpoint to ONNX, once."""

from pathlib import Path

from infermux.plugin import Architecture, LoadRequest, convert_checkpoint, require_activations
from infermux_onnxruntime.decode.interface import save_interface
from infermux_onnxruntime.devices.discovery import provider_for
from infermux_onnxruntime.runtime import ort

MODEL_FILE = "model.onnx"


def convert(request: LoadRequest) -> Path:
    weights = request.weights
    available = provider_for(request).activations(weights)
    require_activations(request, weights, available)
    activations = request.settings.activation_data_type.replace("default", available[0])

    def write(architecture: Architecture, folder: Path) -> None:
        # onnx-ir is slow to import.
        from infermux_onnxruntime.convert.matrices import Recipe
        from infermux_onnxruntime.convert.operations import write_model

        spread = architecture.spread() if weights == activations == "int8" else None
        on_gpu = request.device.kind == "gpu"
        recipe = Recipe(weights=weights, activations=activations, on_gpu=on_gpu, is_spread=bool(spread))
        write_model(spread or architecture, folder / MODEL_FILE, recipe)
        save_interface(folder / MODEL_FILE, request.model)

    key = {"weights": weights, "activations": activations, "runtime": ort.__version__}
    return convert_checkpoint(request, key, write)
