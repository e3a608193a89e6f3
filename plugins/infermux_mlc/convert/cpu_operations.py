"""The operations that only the CPU has kernels for."""

from collections.abc import Sequence

import attrs
import numpy as np

from infermux.plugin import (
    Attention,
    ClampedGate,
    Convolution,
    DeltaRule,
    Experts,
    Floats,
    Linear,
    SelectiveScan,
    require_handled,
)
from infermux_mlc.convert.operations import Recorder
from infermux_mlc.format.program import Node


class CpuRecorder(Recorder):
    def weigh(self, x: int, weights: Floats) -> int:
        return self._add(Node(operation="weigh", width=len(weights), inputs=(x,)), weights)

    def multiply_groups(self, x: int, factors: int, size: int, width: int) -> int:
        return self._add(Node(operation="multiply_groups", width=width, inputs=(x, factors), sizes=(size,)))

    def grouped_columns(self, x: int, start: int, stop: int, size: int, width: int) -> int:
        node = Node(operation="columns", width=width // size * (stop - start), inputs=(x,), start=start)
        return self._add(attrs.evolve(node, input_widths=(width,), sizes=(size,)))

    def sink_attention(self, qkv: int, attention: Attention, sinks: Floats) -> int:
        return self._add(self._attention(qkv, attention), sinks)

    def shared_attention(self, queries: int, attention: Attention) -> int:
        return self._add(self._attention(queries, attention, has_keys=False))

    def convolution(self, x: int, convolution: Convolution) -> int:
        width, taps = convolution.weight.shape
        node = Node(
            operation="convolution", width=width, inputs=(x,), sizes=(taps,), function=convolution.function
        )
        return self._add(node, np.concatenate([*convolution.weight.T, convolution.bias]))

    def delta_rule(self, qkv: int, steps: int, strengths: int, rule: DeltaRule) -> int:
        node = Node(
            operation="delta_rule",
            width=rule.value_heads * rule.value_size,
            inputs=(qkv, steps, strengths),
            sizes=(rule.key_heads, rule.value_heads, rule.key_size, rule.value_size),
        )
        return self._add(node, np.concatenate([rule.decay.rates, rule.decay.bias]))

    def selective_scan(self, xbc: int, steps: int, scan: SelectiveScan) -> int:
        node = Node(
            operation="selective_scan",
            width=scan.heads * scan.head_size,
            inputs=(xbc, steps),
            sizes=(scan.groups, scan.heads, scan.state_size, scan.head_size),
        )
        return self._add(node, np.concatenate([scan.decay.rates, scan.decay.bias, scan.skip]))

    def experts(self, x: int, scores: int, experts: Experts) -> int:
        sizes = (len(experts.down), experts.chosen, int(experts.normalizes))
        choices = self._add(Node(operation="choose_experts", width=0, inputs=(scores,), sizes=sizes))
        y, function = self._expert_linear(x, choices, experts.gate_up, by_row=True), experts.function
        gate = Node(operation="clamped_gate", width=self.nodes[y].width // 2, inputs=(y,))
        if isinstance(function, ClampedGate):
            y = self._add(attrs.evolve(gate, limit=function.limit, scale=function.slope))
        else:
            y = self._add(attrs.evolve(gate, operation=function))
        y = self._expert_linear(y, choices, experts.down, by_row=False)
        return self._add(Node(operation="mix_experts", width=self.nodes[y].width, inputs=(y, choices)))

    def _expert_linear(self, x: int, choices: int, linears: Sequence[Linear], *, by_row: bool) -> int:
        """Each expert's matrix has its number after the node's name. They take the same factors."""
        name, biases = f"experts_{len(self.nodes)}", []
        for number, linear in enumerate(linears):
            require_handled(linear, {"weight", "bias"}, "mlc")
            packing = self._matrices.add(linear.weight, f"{name}.{number}")
            biases += [] if linear.bias is None else [linear.bias]
        node = Node(operation="expert_linear", width=packing.outputs, inputs=(x, choices))
        y = self._add(attrs.evolve(node, weights=name, packing=packing, sizes=(int(by_row),)))
        if not biases:
            return y
        return self._add(
            attrs.evolve(node, operation="expert_bias", inputs=(y, choices)), np.concatenate(biases)
        )
