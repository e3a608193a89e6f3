"""Recurrent layers, each with a state that is an input and an output of the graph."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from infermux.plugin import Convolution, DeltaRule, Floats, SelectiveScan
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter

_LENGTH_EPSILON = 1e-6


@attrs.frozen
class RecurrenceWriter:
    _graph: GraphWriter

    def convolution(self, x: ir.Value, convolution: Convolution) -> ir.Value:
        """The operator reads rows of channels slowly, so two transposes cost less. So does a SiLU apart."""
        graph, (width, taps) = self._graph, convolution.weight.shape
        by_channel = graph.op("Transpose", x, perm=[0, 2, 1])
        inputs = [by_channel, graph.constant(convolution.weight[:, None]), graph.constant(convolution.bias)]
        y = self._with_state("CausalConvWithState", inputs, f"{convolution.layer}.conv", (width, taps - 1))
        return graph.op("Transpose", y, perm=[0, 2, 1])

    def delta_rule(self, qkv: ir.Value, steps: ir.Value, strengths: ir.Value, rule: DeltaRule) -> ir.Value:
        """`GatedDeltaNet` would do all this in one node, but its CPU kernel is not vectorised."""
        graph, key_width = self._graph, rule.key_heads * rule.key_size
        queries, keys, values = graph.split(qkv, [key_width, key_width, rule.value_heads * rule.value_size])
        decay = map(graph.constant, (rule.decay.bias, rule.decay.rates))
        gates = graph.ops("LinearAttentionGate", steps, *decay, strengths, outputs=2, domain=MICROSOFT)
        return self._with_state(
            "LinearAttention",
            [self._of_unit_length(queries, rule), self._of_unit_length(keys, rule), values],
            f"{rule.layer}.recurrent",
            (rule.value_heads, rule.key_size, rule.value_size),
            *gates,
            update_rule="gated_delta",
            q_num_heads=rule.key_heads,
            kv_num_heads=rule.value_heads,
            scale=rule.key_size**-0.5,
        )

    def selective_scan(self, xbc: ir.Value, steps: ir.Value, scan: SelectiveScan) -> ir.Value:
        """Mamba 2 is gated linear attention, with `C` for queries, `B` for keys and `step * x` for values."""
        graph, width = self._graph, scan.heads * scan.head_size
        x, b, c = graph.split(xbc, [width, *[scan.groups * scan.state_size] * 2])
        softplus = map(graph.constant, (scan.decay.bias, np.ones(scan.heads, np.float32)))
        steps = graph.op("LinearAttentionGate", steps, *softplus, domain=MICROSOFT)
        y = self._with_state(
            "LinearAttention",
            [c, b, graph.multiply_groups(x, steps, scan.head_size, width)],
            f"{scan.layer}.recurrent",
            (scan.heads, scan.state_size, scan.head_size),
            self._times(steps, scan.decay.rates),
            update_rule="gated",
            q_num_heads=scan.groups,
            kv_num_heads=scan.heads,
            scale=1.0,
        )
        return graph.op("Add", y, self._times(x, scan.skip.repeat(scan.head_size)))

    def _with_state(
        self,
        operator: str,
        before: Sequence[ir.Value],
        name: str,
        shape: tuple[int, ...],
        *after: ir.Value,
        **attributes: Any,
    ) -> ir.Value:
        """The state's place among the operator's inputs is between `before` and `after`."""
        graph = self._graph
        past = graph.input(f"past.{name}", ["batch", *shape])
        y, present = graph.ops(operator, *before, past, *after, outputs=2, domain=MICROSOFT, **attributes)
        graph.output(present, f"present.{name}", ["batch", *shape])
        return y

    def _of_unit_length(self, x: ir.Value, rule: DeltaRule) -> ir.Value:
        """For each head. It is an RMS norm but for a constant."""
        graph, size = self._graph, rule.key_size
        weight = graph.constant(np.full(size, size**-0.5, np.float32))
        heads = graph.reshape(x, 0, -1, size)
        heads = graph.op(
            "SimplifiedLayerNormalization", heads, weight, axis=-1, epsilon=_LENGTH_EPSILON / size
        )
        return graph.reshape(heads, 0, -1, rule.key_heads * size)

    def _times(self, x: ir.Value, factors: Floats) -> ir.Value:
        return self._graph.op("Mul", x, self._graph.constant(factors))
