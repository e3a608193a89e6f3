import shutil

import numpy as np
import safetensors.numpy

import infermux
from infermux.plugin import quantize_int4, quantize_int8
from infermux_mlc.format.program import GROUP


def as_stored(matrix, weights):
    """The values that a matrix stands for, once it is packed for a GPU."""
    if weights == "int8":
        quantized = quantize_int8(matrix)
        return quantized.values[:, 0] * quantized.scales
    if weights == "int4":
        quantized = quantize_int4(matrix, GROUP)
        groups = (quantized.values - quantized.zero_points[..., None]) * quantized.scales[..., None]
        return groups.reshape(len(matrix), -1)[:, : matrix.shape[1]]
    return matrix.astype(weights)


def _rounded(name, tensor, weights):
    if tensor.ndim == 1 or weights == "float32":
        return tensor
    is_sensitive = any(part in name for part in ("embed", "q_proj", "k_proj", "v_proj"))
    kind = "int8" if weights == "int4" and is_sensitive else weights
    return np.ascontiguousarray(as_stored(tensor, kind), np.float32)


def logprobs_with_rounded_weights(checkpoint, weights, ids, folder):
    """Leaves only the kernels' own error to be measured, and not the quantiser's."""
    path = shutil.copytree(checkpoint, folder / "rounded") / "model.safetensors"
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    safetensors.numpy.save_file(
        {name: _rounded(name, value, weights) for name, value in tensors.items()}, path
    )
    with infermux.load(path.parent, backend="reference") as engine:
        return engine.create_session().next_logprobs(ids)
