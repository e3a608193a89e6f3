"""What type the weights of a ready-made ONNX model have."""

import math
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from infermux.models.layout import DENOISERS, PIPELINE_INDEX


def weights_of_export(main: Path) -> str:
    """The commonest type in a graph, or in a diffusion model's denoiser, spelt as `weights` is."""
    if main.suffix == ".xml":
        return _weights_of_openvino(main)
    import onnx  # It is slow to import.

    if main.name == PIPELINE_INDEX:
        main = next(path for name in DENOISERS if (path := main.parent / name / "model.onnx").exists())
    sizes: Counter[str] = Counter()
    for tensor in onnx.load(main, load_external_data=False).graph.initializer:
        name = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        sizes[name.removeprefix("u")] += math.prod(tensor.dims)
    return max(sizes, key=sizes.__getitem__, default="float32")


def _weights_of_openvino(path: Path) -> str:
    sizes: Counter[str] = Counter()
    for data in ElementTree.parse(path).iterfind(".//layer[@type='Const']/data"):
        name = data.get("element_type", "")
        sizes[("float" if name.startswith("f") else "int") + name[1:]] += int(data.get("size", 0))
    return max(sizes, key=sizes.__getitem__, default="float32")
