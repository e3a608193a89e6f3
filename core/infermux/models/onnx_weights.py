"""What type the weights of a ready-made ONNX model have."""

import math
from collections import Counter
from pathlib import Path

from infermux.models.layout import DENOISERS, PIPELINE_INDEX


def weights_of_export(main: Path) -> str:
    """The commonest type in a graph, or in a diffusion model's denoiser, spelt as `weights` is."""
    import onnx  # It is slow to import.

    if main.name == PIPELINE_INDEX:
        main = next(path for name in DENOISERS if (path := main.parent / name / "model.onnx").exists())
    sizes: Counter[str] = Counter()
    for tensor in onnx.load(main, load_external_data=False).graph.initializer:
        name = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        sizes[name.removeprefix("u")] += math.prod(tensor.dims)
    return max(sizes, key=sizes.__getitem__, default="float32")
