"""What `quantize_int8` can do besides rounding each weight to its nearest step."""

import numpy as np
import pytest

from infermux.models.spread_rounding import variances_before
from infermux.plugin import quantize_int8, spread_weights

# Widths that whole blocks of 64 fill, that only smaller ones do, and that need padding in a group.
SHAPES = pytest.mark.parametrize(("width", "group_size"), [(192, None), (192, 64), (80, None), (80, 32)])


def restored(quantized, width):
    return (quantized.values * quantized.scales[..., None]).reshape(len(quantized.values), -1)[:, :width]


@SHAPES
def test_errors_cancel_along_large_inputs(width, group_size):
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(width) % 16, 1, 20).astype(np.float32)
    inputs = spread_weights(rng.standard_normal((500, width), np.float32) * sizes)
    weights = spread_weights(rng.standard_normal((300, width), np.float32) / sizes)
    plain, compensated = (
        np.linalg.norm(inputs @ (restored(quantize_int8(weights, group_size, **hint), width) - weights).T)
        for hint in ({}, {"input_variances": sizes**2})
    )
    assert compensated < 0.6 * plain


@pytest.mark.parametrize("width", [1, 7, 128])
def test_bounded_pairs_cannot_overflow_16_bits(width):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((300, width), np.float32)
    weights[:3] = np.array([[1], [-1], [0]])
    variances = variances_before(rng.uniform(-1, 1, width).astype(np.float32))
    quantized = quantize_int8(weights, input_variances=variances, bounds_pairs=True)
    codes = np.pad(quantized.values[:, 0].astype(int), [(0, 0), (0, width % 2)]).reshape(300, -1, 2)
    for sign in (1, -1):  # The worst inputs are 255 where a weight has that sign, and 0 elsewhere.
        assert (255 * np.maximum(sign * codes, 0).sum(axis=-1)).max() <= np.iinfo(np.int16).max
    assert (np.abs(restored(quantized, width) - weights) <= 3 * quantized.scales).all()


@pytest.mark.parametrize("norm_weight", [[0, 0, 0, 0], [0, 1e-30, -1, 1e4]])
def test_a_norm_with_weights_of_zero(norm_weight):
    weights = np.random.default_rng(0).standard_normal((9, 4), np.float32)
    quantized = quantize_int8(weights, input_variances=variances_before(np.array(norm_weight, np.float32)))
    np.testing.assert_allclose(restored(quantized, 4), weights, atol=0.05)
