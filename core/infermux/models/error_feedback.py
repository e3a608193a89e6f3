"""Rounds a matrix a block of columns at a time, each making up for the errors of those before it.

This is GPTQ's idea. The errors that count are those in the products with sample inputs. Keeping only the
sample's main directions makes the work grow with the matrix's size, not with the cube of its width.
"""

from collections.abc import Callable

import numpy as np

from infermux.contract.protocols import Floats

_DIRECTIONS = 256
# The weight of a column's own error, against a typical input's. It stands for all other texts.
_DAMPING = 0.7
# How much more the first token counts. All others attend to it, and it is much the same in every text.
_FIRST_TOKEN = 16


class ErrorFeedback:
    """Rounds a matrix so that its products with inputs like the sample's change least."""

    def __init__(self, sample: Floats, block: int) -> None:
        """`sample` is `[tokens, inputs]`, and `block` divides its width."""
        # Relative errors are what counts, and the first token has inputs hundreds of times the others'.
        sample = sample / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), 1e-20)
        sample /= np.sqrt(_DAMPING * np.median(np.einsum("ij,ij->j", sample, sample)) + 1e-6)
        sample[0] *= _FIRST_TOKEN
        main = np.linalg.eigh(sample @ sample.T).eigenvectors[:, -_DIRECTIONS:].T @ sample
        self._columns = [slice(start, start + block) for start in range(0, sample.shape[1], block)]
        self._inputs = [np.ascontiguousarray(main[:, columns].T) for columns in self._columns]
        self._corrections: list[Floats] = []
        # The cost of an error in each direction, once the later blocks have made up for what they can.
        cost = np.eye(len(main))
        for inputs in reversed(self._inputs):
            weighted = inputs @ cost
            correction = np.linalg.solve(weighted @ inputs.T + np.eye(block), weighted)
            cost -= weighted.T @ correction
            self._corrections.insert(0, np.ascontiguousarray(correction.T, np.float32))

    def round(self, weights: Floats, round_block: Callable[[Floats, slice], Floats]) -> None:
        """`round_block` gets values and their columns, keeps their codes, and gives what those stand for."""
        errors = np.zeros((len(weights), self._inputs[0].shape[1]), np.float32)
        for columns, inputs, correction in zip(self._columns, self._inputs, self._corrections, strict=True):
            rounded = round_block(weights[:, columns] - errors @ correction, columns)
            errors += (rounded - weights[:, columns]) @ inputs
