"""The graph's node for the operation of `infermux.contract.experts`."""

import attrs

from infermux.contract.experts import ClampedGate
from infermux.contract.model.graph import Operation, Tensor
from infermux.contract.operations import GateFunction


@attrs.frozen(kw_only=True)
class MixExperts(Operation):
    """Its inputs are the rows, and each row's score for every expert. Each tensor stacks all the experts."""

    name = "experts"
    chosen: int
    normalizes: bool
    function: GateFunction | ClampedGate
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    #: Multiply each expert's result.
    gains: Tensor | None = None
    #: As gpt-oss stores them: `[experts, inputs, outputs]`, with gate and up taking turns.
    is_transposed: bool = False
