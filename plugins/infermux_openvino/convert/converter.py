"""Converts a checkpoint to OpenVINO IR, once."""

from pathlib import Path

from infermux.plugin import Architecture, LoadRequest, ModelError, convert_checkpoint
from infermux_openvino.convert.matrices import MatrixStore
from infermux_openvino.convert.operations import build_model
from infermux_openvino.convert.weight_file import WeightFile
from infermux_openvino.devices.precision import require_precision
from infermux_openvino.runtime import ov

MODEL_FILE = "openvino_model.xml"


def convert(request: LoadRequest) -> Path:
    for_npu = request.device.kind == "npu"
    weights = request.weights
    require_precision(request, weights)

    def write(architecture: Architecture, folder: Path) -> None:
        # Only the CPU rounds activations, and a file's own blocks would not survive it.
        may_spread = weights == "int8" and request.device.kind == "cpu" and not architecture.block_formats
        spread = architecture.spread() if may_spread else None
        store = MatrixStore(weights, WeightFile(folder), for_npu=for_npu, stream_is_spread=bool(spread))
        save_model(build_model(spread or architecture, store), store, folder)

    return convert_checkpoint(request, {"weights": weights, "runtime": ov.__version__}, write)


def save_model(model: ov.Model, store: MatrixStore, folder: Path) -> None:
    try:
        ov.save_model(model, folder / MODEL_FILE, compress_to_fp16=False)
    except RuntimeError as error:  # OpenVINO does not say why a write failed.
        raise ModelError(f"Cannot write to {folder.parent}. Free some space, or set cache_dir.") from error
    store.file.merge(folder / MODEL_FILE)
