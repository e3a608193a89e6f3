"""Converts an encoder once, and runs it on texts that lie end to end."""

from pathlib import Path

import numpy as np

from infermux.plugin import Encoder, EncoderArchitecture, Floats, LoadRequest, TextBatch, convert_encoder
from infermux_onnxruntime.convert.converter import MODEL_FILE
from infermux_onnxruntime.devices.discovery import provider_for
from infermux_onnxruntime.graph import OnnxRuntimeGraph
from infermux_onnxruntime.runtime import ort

# Attention holds the scores of this many queries at once, so a long text needs little memory.
_TILE_QUERIES = 256


class OnnxRuntimeEncoder(Encoder):
    def __init__(self, request: LoadRequest) -> None:
        self.weights = request.weights
        self._graph = OnnxRuntimeGraph(request, _convert(request) / MODEL_FILE)

    def encode(self, batch: TextBatch) -> Floats:
        offered = {
            "input_ids": batch.tokens[None],
            "position_ids": batch.positions[None],
            "token_type_ids": batch.types[None],
            "tiles": batch.tiles(_TILE_QUERIES),
        }
        states: Floats = self._graph.run(
            {name: offered[name].astype(np.int64) for name in self._graph.inputs}
        )["states"][0]
        return states

    def close(self) -> None:
        self._graph.close()


def _convert(request: LoadRequest) -> Path:
    weights = request.weights
    activations = provider_for(request).activations(weights)[0]

    def write(architecture: EncoderArchitecture, folder: Path) -> None:
        # onnx-ir is slow to import.
        from infermux_onnxruntime.convert.matrices import Recipe
        from infermux_onnxruntime.encode.operations import write_encoder

        recipe = Recipe(
            weights=weights, activations=activations, on_gpu=request.device.kind == "gpu", is_spread=False
        )
        write_encoder(architecture, folder / MODEL_FILE, recipe)

    return convert_encoder(
        request, {"weights": weights, "activations": activations, "runtime": ort.__version__}, write
    )
