"""The graph's nodes for the operations of `infermux.contract.recurrence`."""

from typing import Literal

import attrs

from infermux.contract.model.graph import Operation, Tensor


@attrs.frozen
class Recurrent(Operation):
    needs_all_rows = True


@attrs.frozen(kw_only=True)
class Convolve(Recurrent):
    name = "convolution"
    weight: Tensor
    bias: Tensor | None
    function: Literal["silu"] | None


@attrs.frozen(kw_only=True)
class Decaying(Recurrent):
    #: Each head's rate of decay is `-exp` of its value here.
    log_rates: Tensor
    step_bias: Tensor

    @property
    def heads(self) -> int:
        return self.log_rates.shape[0]


@attrs.frozen(kw_only=True)
class FollowDeltaRule(Decaying):
    name = "delta_rule"
    key_heads: int
    key_size: int


@attrs.frozen(kw_only=True)
class Scan(Decaying):
    name = "selective_scan"
    groups: int
    state_size: int
    skip: Tensor
