"""Which matrices get `spread_weights`, and its counterpart for their inputs.

A few huge weights coarsen their rows' steps, and a few huge activations those of their groups, which CPUs
with integer dot products round too. Mixing costs a small product, so only some matrices get it.
"""

import numpy as np

from infermux.plugin import Floats, hadamard
from infermux_openvino.runtime import ops, ov

#: Where a model's `rt_info` says that its outliers were spread.
IS_SPREAD = ["infermux", "is_spread"]
#: And that its residual stream was, too.
STREAM_IS_SPREAD = ["infermux", "stream_is_spread"]
# Times the root mean square. Trained matrices pass it where they make or read massive activations.
_OUTLIER = 25
# The same, once the rows have been mixed. Normally distributed values stay below 6.
_MIXED_OUTLIER = 8


def has_outliers(weights: Floats, *, rows_are_mixed: bool = False) -> bool:
    largest = max(weights.max(), -weights.min())
    return bool(
        largest
        > (_MIXED_OUTLIER if rows_are_mixed else _OUTLIER) * np.sqrt(np.vdot(weights, weights) / weights.size)
    )


def spread(x: ov.Output) -> ov.Output:
    """Doing it twice gives `x` again."""
    width = x.get_partial_shape()[-1].get_length()
    mixer = hadamard(width)
    blocks = ops.reshape(x, [0, 0, width // len(mixer), len(mixer)], special_zero=True)
    return ops.reshape(ops.matmul(blocks, mixer, False, True), [0, 0, width], special_zero=True).output(0)
