"""Rounding to 4 bits with a sample of the matrix's inputs."""

import numpy as np

from infermux.plugin import quantize_int4


def product_errors(weights, inputs, sample):
    rounded = quantize_int4(weights, 32, sample)
    codes = rounded.values.reshape(len(weights), -1, 32) - rounded.zero_points[..., None].astype(np.float32)
    actual = (codes * rounded.scales[..., None]).reshape(weights.shape)
    return np.linalg.norm(inputs @ (actual - weights).T, axis=1)


def test_it_helps_inputs_like_the_samples_and_the_first_token_most():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(64, 512)).astype(np.float32)
    common = rng.normal(size=(400, 16)) @ rng.normal(size=(16, 512))
    sample, unseen = np.split((common + rng.normal(size=common.shape)).astype(np.float32), 2)
    sample[0] = unseen[0] = 1000 * rng.normal(size=512)

    plain, calibrated = (product_errors(weights, unseen, given) for given in (None, sample))

    assert calibrated[1:].mean() < 0.6 * plain[1:].mean()
    assert calibrated[0] < 0.35 * plain[0]
