"""Finds out whether this CPU's products of bytes overflow, as those of x86 without VNNI do."""

import functools

import numpy as np

from infermux_onnxruntime.devices.provider import CPU
from infermux_onnxruntime.runtime import ort

# `y = MatMulInteger(uint8 x, int8 w)`, ready-made since onnx takes longer to import than a model to load.
_PRODUCT = bytes.fromhex(
    "080a3a3e0a180a01780a0177120179220d4d61744d756c496e74656765721201675a090a017812040a0208025a090a01"
    "7712040a02080362090a017912040a02080642040a001015"
)
_SIZE = 64


@functools.cache
def byte_products_saturate() -> bool:
    """The runtime has a switch for a safe kernel, but it would slow down CPUs with VNNI too."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    feeds = {"x": np.full((_SIZE, _SIZE), 255, np.uint8), "w": np.full((_SIZE, _SIZE), 127, np.int8)}
    (product,) = ort.InferenceSession(_PRODUCT, options, providers=[CPU]).run(None, feeds)
    return bool((product != _SIZE * 255 * 127).any())
