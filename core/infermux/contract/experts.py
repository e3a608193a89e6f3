"""A mixture of experts: many feed-forward blocks, of which each token uses a few."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import attrs

from infermux.contract.operations import GateFunction, Linear

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class ClampedGate:
    """gpt-oss's: `gate * sigmoid(slope * gate) * (up + 1)`, after `gate <= limit` and `|up| <= limit`."""

    limit: float
    slope: float


@attrs.frozen(kw_only=True)
class Experts:
    """The weighted sum of `down(function(gate) * up)` over the experts with a token's highest scores."""

    #: How many a token uses.
    chosen: int
    #: The weights are the softmax of the chosen scores if this is set, and else that of all the scores.
    normalizes: bool
    function: GateFunction | ClampedGate
    #: One for each expert, with the gate's rows first. Load one at a time: together they are very large.
    gate_up: Sequence[Linear]
    down: Sequence[Linear]


class ExpertOperations(Protocol[T]):
    def experts(self, x: T, scores: T, experts: Experts) -> T: ...
