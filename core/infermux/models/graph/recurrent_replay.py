"""A graph's recurrent layers, as calls of a backend's operations."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from infermux.contract.model.graph import Value
from infermux.contract.model.recurrent_layers import Convolve, Decaying, FollowDeltaRule, Scan
from infermux.contract.recurrence import Convolution, Decay, DeltaRule, RecurrentOperations, SelectiveScan
from infermux.models.graph.weights import Weights

T = TypeVar("T")


def build_recurrent(
    value: Value, inputs: Sequence[T], to: RecurrentOperations[T], weights: Weights, layer: int
) -> T:
    def decay(of: Decaying) -> Decay:
        return Decay(rates=-np.exp(weights.read(of.log_rates)), bias=weights.read(of.step_bias))

    match value.operation, inputs:
        case Convolve(weight=weight, bias=bias, function=function), [x]:
            taps, shift = weights.read(weight)[:, 0], weights.array(bias, value.width, 0)
            return to.convolution(x, Convolution(layer=layer, weight=taps, bias=shift, function=function))
        case FollowDeltaRule() as node, [qkv, steps, strengths]:
            rule = DeltaRule(
                layer=layer,
                key_heads=node.key_heads,
                value_heads=node.heads,
                key_size=node.key_size,
                value_size=value.width // node.heads,
                decay=decay(node),
            )
            return to.delta_rule(qkv, steps, strengths, rule)
        case Scan() as node, [xbc, steps]:
            scan = SelectiveScan(
                layer=layer,
                heads=node.heads,
                groups=node.groups,
                head_size=value.width // node.heads,
                state_size=node.state_size,
                decay=decay(node),
                skip=weights.read(node.skip),
            )
            return to.selective_scan(xbc, steps, scan)
    raise NotImplementedError(value.operation)
