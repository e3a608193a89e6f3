"""A mixture of experts, one expert at a time."""

import numpy as np

from infermux.plugin import ClampedGate, Experts, Floats, Linear
from infermux_reference.functions import FUNCTIONS, sigmoid


class Mixture:
    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self._gate_up, self._down = ([*map(_load, part)] for part in (experts.gate_up, experts.down))

    def mix(self, x: Floats, scores: Floats) -> Floats:
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self._experts.chosen]
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = np.take_along_axis(shares, best, axis=1)
        weights /= (weights if self._experts.normalizes else shares).sum(axis=1, keepdims=True)
        y = np.zeros_like(x)
        for expert in np.unique(best):
            rows, places = np.nonzero(best == expert)
            (gate_up, first_bias), (down, second_bias) = self._gate_up[expert], self._down[expert]
            gated = self._gated(*np.split(x[rows] @ gate_up.T + first_bias, 2, axis=1))
            y[rows] += (gated @ down.T + second_bias) * weights[rows, places, None]
        return y

    def _gated(self, gate: Floats, up: Floats) -> Floats:
        if not isinstance(function := self._experts.function, ClampedGate):
            return FUNCTIONS[function](gate) * up
        gate = np.minimum(gate, function.limit)
        return gate * sigmoid(function.slope * gate) * (up.clip(-function.limit, function.limit) + 1)


def _load(linear: Linear) -> tuple[Floats, Floats | float]:
    return linear.weight.load(), 0 if linear.bias is None else linear.bias
