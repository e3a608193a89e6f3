"""Rounds a spread matrix so that its errors cancel along the inputs that are likely to be large.

Spreading shares a large input among the columns of its block, so each column's error can be made up for by
the next ones. This is GPTQ within each block, with the inputs' variances in place of a sample.
"""

import numpy as np

from infermux.contract.protocols import Floats
from infermux.models.spreading import hadamard

# Of the mean weight. It keeps a weight of zero from standing for an endless input.
_LEAST_WEIGHT = 0.01


def variances_before(norm_weight: Floats) -> Floats:
    """A guess from a norm's weights alone: training gives small ones to the inputs that are large."""
    sizes = np.abs(norm_weight)
    return np.asarray(1 / np.maximum(sizes / (sizes.mean() or 1), _LEAST_WEIGHT), np.float32)


class SpreadRounding:
    def __init__(self, input_variances: Floats) -> None:
        mixer = hadamard(len(input_variances)).astype(np.float64)
        precisions = mixer / input_variances.reshape(-1, 1, len(mixer)) @ mixer
        factors = np.linalg.cholesky(precisions)
        #: `[blocks, column, earlier column]`: how much of the earlier one's error a column makes up for.
        self._shares = (factors / factors.diagonal(axis1=1, axis2=2)[:, None]).astype(np.float32)

    def round(self, steps: Floats, limit: int) -> Floats:
        """Whole numbers within `limit` of zero, for `[rows, inputs]`."""
        blocks, size, _ = self._shares.shape
        columns = steps.reshape(-1, blocks, size).transpose(1, 2, 0).copy()
        errors = np.zeros_like(columns)
        for index in range(size):
            wanted = columns[:, index] - (self._shares[:, None, index, :index] @ errors[:, :index])[:, 0]
            columns[:, index] = np.rint(wanted).clip(-limit, limit)
            errors[:, index] = wanted - columns[:, index]
        return columns.transpose(2, 0, 1).reshape(steps.shape)
