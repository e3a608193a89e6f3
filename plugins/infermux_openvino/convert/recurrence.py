"""Recurrent layers, in the forms that OpenVINO's paging turns into its kernels over tables of states."""

from collections.abc import Sequence

import attrs
import numpy as np

from infermux.plugin import Convolution, Decay, DeltaRule, SelectiveScan, require_handled
from infermux_openvino.convert.state import Variables
from infermux_openvino.fused import fused_node
from infermux_openvino.runtime import ops, ov

_END = np.iinfo(np.int64).max


@attrs.frozen
class RecurrentLayers:
    _variables: Variables

    def convolve(self, x: ov.Output, convolution: Convolution) -> ov.Output:
        """The state has one value more than it needs, as the paged kernel's has."""
        require_handled(convolution, ("layer", "weight", "bias", "function"), "openvino")
        name, (width, taps) = f"convolution.{convolution.layer}", convolution.weight.shape
        columns = ops.concat([self._variables.read(name, [width, taps]), ops.transpose(x, [0, 2, 1])], -1)
        self._variables.write(name, ops.slice(columns, [-taps], [_END], [1], [2]))
        weight = ops.constant(np.ascontiguousarray(convolution.weight[:, None, None]))
        sums = ops.group_convolution(columns, weight, [1], [0], [0], [1])
        y = ops.transpose(ops.slice(sums, [1], [_END], [1], [2]), [0, 2, 1])
        if convolution.bias.any():
            y = ops.add(y, convolution.bias[None, None])
        return (ops.swish(y) if convolution.function else y).output(0)

    def delta_rule(
        self, qkv: ov.Output, steps: ov.Output, strengths: ov.Output, rule: DeltaRule
    ) -> ov.Output:
        handled = ("layer", "key_heads", "value_heads", "key_size", "value_size", "decay")
        require_handled(rule, handled, "openvino")
        name, keys = f"delta_rule.{rule.layer}", (rule.key_heads, rule.key_size)
        heads = _split_heads(qkv, [keys, keys, (rule.value_heads, rule.value_size)])
        state = self._variables.read(name, [rule.value_heads, rule.key_size, rule.value_size])
        log_decays = ops.multiply(_step_sizes(steps, rule.decay), rule.decay.rates[None, None])
        inputs = [*heads, state, log_decays, ops.sigmoid(strengths)]
        norms = {"fuse_qk_l2norm": "true", "q_l2_norm_eps": "1e-6", "k_l2_norm_eps": "1e-6"}
        result, new_state = fused_node("GatedDeltaNet", inputs, 2, **norms).outputs()
        self._variables.write(name, _as_node(new_state))
        return _joined(result, rule.value_heads * rule.value_size)

    def scan(self, xbc: ov.Output, steps: ov.Output, scan: SelectiveScan) -> ov.Output:
        handled = ("layer", "heads", "groups", "head_size", "state_size", "decay", "skip")
        require_handled(scan, handled, "openvino")
        name, groups = f"selective_scan.{scan.layer}", (scan.groups, scan.state_size)
        x, b, c = _split_heads(xbc, [(scan.heads, scan.head_size), groups, groups])
        state = self._variables.read(name, [scan.heads, scan.head_size, scan.state_size])
        inputs = [ops.constant(scan.decay.rates), _step_sizes(steps, scan.decay), b, x, c, state]
        result, new_state = fused_node("SelectiveSSM", inputs, 2).outputs()
        self._variables.write(name, _as_node(new_state))
        skipped = ops.multiply(x, scan.skip[None, None, :, None])
        return _joined(ops.add(result, skipped).output(0), scan.heads * scan.head_size)


def _split_heads(x: ov.Output, shapes: Sequence[tuple[int, int]]) -> list[ov.Node]:
    """`[batch, tokens, heads, size]` for each `(heads, size)`."""
    parts = ops.variadic_split(x, -1, [heads * size for heads, size in shapes]).outputs()
    return [ops.reshape(part, [0, 0, *shape], True) for part, shape in zip(parts, shapes, strict=True)]


def _joined(heads: ov.Output, width: int) -> ov.Output:
    return ops.reshape(heads, [0, 0, width], special_zero=True).output(0)


def _step_sizes(steps: ov.Output, decay: Decay) -> ov.Node:
    require_handled(decay, ("rates", "bias"), "openvino")
    return ops.softplus(ops.add(steps, decay.bias[None, None]))


def _as_node(output: ov.Output) -> ov.Node:
    """Python's `assign` takes no other than a node's first output."""
    return ops.convert(output, ov.Type.f32)
