"""Converts an encoder once, and runs it on padded texts."""

from pathlib import Path

import numpy as np

from infermux.plugin import Encoder, EncoderArchitecture, Floats, LoadRequest, TextBatch, convert_encoder
from infermux_openvino.convert.converter import MODEL_FILE, save_model
from infermux_openvino.convert.matrices import MatrixStore
from infermux_openvino.convert.weight_file import WeightFile
from infermux_openvino.devices.compiling import compile_model
from infermux_openvino.encode.operations import build_encoder
from infermux_openvino.runtime import ov, shared_core


class OpenVINOEncoder(Encoder):
    pads = True

    def __init__(self, request: LoadRequest) -> None:
        self.weights, core = request.weights, shared_core()

        def write(architecture: EncoderArchitecture, folder: Path) -> None:
            store = MatrixStore(self.weights, WeightFile(folder), for_npu=False)
            save_model(build_encoder(architecture, store), store, folder)

        folder = convert_encoder(request, {"weights": self.weights, "runtime": ov.__version__}, write)
        compiled = compile_model(core, core.read_model(folder / MODEL_FILE), self.weights, request)
        self._request = compiled.create_infer_request()

    def encode(self, batch: TextBatch) -> Floats:
        mask = batch.mask
        positions = np.arange(mask.shape[1], dtype=np.int64)[None]
        self._request.start_async(
            [batch.padded(batch.tokens), batch.padded(batch.types), mask.astype(np.int64), positions]
        )
        self._request.wait()
        states: Floats = self._request.get_output_tensor().data[mask]
        return states

    def close(self) -> None:
        del self._request
