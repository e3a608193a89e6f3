"""Converts a checkpoint to ONNX, once."""

from pathlib import Path

from infermux.plugin import Architecture, LoadRequest, convert_checkpoint, require_activations
from infermux_onnxruntime.runtime import ort

MODEL_FILE = "model.onnx"
# Raise this whenever `operations` would build another graph.
_GRAPH_VERSION = "1"


def convert(request: LoadRequest) -> Path:
    weights = "int8" if request.settings.weights == "auto" else request.settings.weights
    available = ("int8", "float32") if weights.startswith("int") else ("float32",)
    require_activations(request, weights, available)
    activations = request.settings.activation_data_type.replace("default", available[0])

    def write(architecture: Architecture, folder: Path) -> None:
        from infermux_onnxruntime.operations import write_model  # onnx-ir is slow to import.

        write_model(architecture, folder / MODEL_FILE, weights=weights, activations=activations)

    key = {
        "weights": weights,
        "activations": activations,
        "graph": _GRAPH_VERSION,
        "runtime": ort.__version__,
    }
    return convert_checkpoint(request, key, write)
