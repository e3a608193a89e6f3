"""A mixture of experts, one expert at a time."""

from collections.abc import Callable

import numpy as np

from infermux.plugin import ClampedGate, Experts, Floats, Linear, Matrix
from infermux_reference.functions import FUNCTIONS, sigmoid


class Mixture:
    def __init__(self, experts: Experts, load: Callable[[Matrix], Floats]) -> None:
        self._experts, self._load = experts, load

    def mix(self, x: Floats, scores: Floats) -> Floats:
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self._experts.chosen]
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = np.take_along_axis(shares, best, axis=1)
        weights /= (weights if self._experts.normalizes else shares).sum(axis=1, keepdims=True)
        y = np.zeros_like(x)
        for expert in np.unique(best):
            rows, places = np.nonzero(best == expert)
            gated = self._gated(*np.split(self._times(x[rows], self._experts.gate_up[expert]), 2, axis=1))
            y[rows] += self._times(gated, self._experts.down[expert]) * weights[rows, places, None]
        return y

    def _gated(self, gate: Floats, up: Floats) -> Floats:
        if not isinstance(function := self._experts.function, ClampedGate):
            return FUNCTIONS[function](gate) * up
        gate = np.minimum(gate, function.limit)
        up = up.clip(-function.limit, function.limit)
        return np.asarray(gate * sigmoid(function.slope * gate) * (up + 1))

    def _times(self, x: Floats, linear: Linear) -> Floats:
        y: Floats = x @ self._load(linear.weight).T
        return y if linear.bias is None else y + linear.bias
