import numpy as np

from infermux.plugin import quantize_int4, quantize_int8
from infermux_mlc.program import GROUP


def as_stored(matrix, weights):
    """The values that a packed matrix stands for."""
    if weights == "int8":
        quantized = quantize_int8(matrix)
        return quantized.values[:, 0] * quantized.scales
    if weights == "int4":
        quantized = quantize_int4(matrix, GROUP)
        scales = quantized.scales.astype(np.float16).astype(np.float32)
        groups = (quantized.values - quantized.zero_points[..., None]) * scales[..., None]
        return groups.reshape(len(matrix), -1)[:, : matrix.shape[1]]
    return matrix.astype(weights)
