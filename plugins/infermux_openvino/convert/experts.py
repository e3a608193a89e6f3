"""A mixture of experts, over OpenVINO's grouped product, which reads only the matrices that have rows."""

from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.plugin import (
    ClampedGate,
    Experts,
    Floats,
    Linear,
    Matrix,
    Quantized,
    pack_nibbles,
    quantize_int4,
    quantize_int8,
    require_handled,
    to_float16,
)
from infermux_openvino.convert.weight_file import WeightFile
from infermux_openvino.runtime import grouped_matmul, ops, ov, search_sorted

_GROUP_SIZE = 32


@attrs.frozen
class ExpertLayers:
    _weights: str
    _file: WeightFile

    def mix(self, x: ov.Output, scores: ov.Output, experts: Experts) -> ov.Output:
        require_handled(experts, ("chosen", "normalizes", "function", "gate_up", "down"), "openvino")
        count, (width, size) = len(experts.down), experts.down[0].weight.shape
        shares, chosen = _route(ops.reshape(scores, [-1, count], special_zero=False), experts)
        # One row for each choice of each token, in the order of the experts.
        choices = ops.reshape(chosen, [-1], special_zero=False)
        owners, order = ops.topk(choices, ops.squeeze(ops.shape_of(choices), 0), 0, "min", "value").outputs()
        ends = search_sorted(owners, ops.constant(np.arange(count, dtype=np.int32)), right_mode=True)
        tokens = ops.divide(order, np.int32(experts.chosen))
        rows = ops.gather(ops.reshape(x, [-1, width], special_zero=False), tokens, 0)

        def product(rows: ov.Node, linears: Sequence[Linear]) -> ov.Node:
            require_handled(linears[0], ("weight", "bias"), "openvino")
            y = grouped_matmul(rows, self._stacked([linear.weight for linear in linears]), ends)
            biases = [linear.bias for linear in linears if linear.bias is not None]
            return ops.add(y, ops.gather(ops.constant(np.stack(biases)), owners, 0)) if biases else y

        gate, up = ops.variadic_split(product(rows, experts.gate_up), 1, [size, size]).outputs()
        results = product(_gated(gate, up, experts), experts.down)
        by_token = ops.reshape(
            ops.scatter_update(results, order, results, 0), [-1, experts.chosen, width], False
        )
        mixed = ops.matmul(ops.unsqueeze(shares, 1), by_token, False, False)
        return ops.reshape(mixed, ops.shape_of(x), special_zero=False).output(0)

    def _stacked(self, matrices: Sequence[Matrix]) -> ov.Node:
        """`[experts, outputs, inputs]`"""
        shape = [len(matrices), *matrices[0].shape]
        if self._weights == "float32":
            return self._file.constant((matrix.load() for matrix in matrices), ov.Type.f32, shape)
        if self._weights == "float16":
            halves = (to_float16(matrix.load()) for matrix in matrices)
            widened = _widen(self._file.constant(halves, ov.Type.f16, shape))
            widened.get_rt_info()["decompression_0"] = ""
            return widened
        if self._weights == "int8" or matrices[0].sensitive or shape[2] % _GROUP_SIZE:
            return self._quantized(matrices, quantize_int8, ov.Type.i8, shape)
        grouped = [*shape[:2], shape[2] // _GROUP_SIZE, _GROUP_SIZE]
        groups = self._quantized(matrices, lambda x: quantize_int4(x, _GROUP_SIZE), ov.Type.u4, grouped)
        return ops.reshape(groups, shape, special_zero=False)

    def _quantized(
        self,
        matrices: Sequence[Matrix],
        quantize: Callable[[Floats], Quantized],
        kind: ov.Type,
        shape: list[int],
    ) -> ov.Node:
        """Each run along the last axis of `shape` has a scale."""
        scales: list[Floats] = []
        zero_points: list[NDArray[np.int8]] = []

        def codes() -> Iterator[NDArray[np.int8] | NDArray[np.uint8]]:
            for matrix in matrices:
                quantized = quantize(matrix.load())
                scales.append(quantized.scales)
                if quantized.zero_points is not None:
                    zero_points.append(quantized.zero_points.reshape(-1))
                yield pack_nibbles(quantized.values) if kind == ov.Type.u4 else quantized.values

        steps, per_run = _widen(self._file.constant(codes(), kind, shape)), [*shape[:-1], 1]
        if zero_points:
            packed = pack_nibbles(np.concatenate(zero_points))
            steps = ops.subtract(steps, _widen(self._file.constant([packed], kind, per_run)))
            return ops.multiply(
                steps, _widen(self._file.constant(map(to_float16, scales), ov.Type.f16, per_run))
            )
        return ops.multiply(steps, self._file.constant(scales, ov.Type.f32, per_run))


def _route(scores: ov.Node, experts: Experts) -> tuple[ov.Output, ov.Output]:
    """Each token's weights, and the experts that they are for."""
    ranked = scores if experts.normalizes else ops.softmax(scores, 1)
    best, chosen = ops.topk(ranked, experts.chosen, 1, "max", "value").outputs()
    return (ops.softmax(best, 1).output(0) if experts.normalizes else best), chosen


def _gated(gate: ov.Output, up: ov.Output, experts: Experts) -> ov.Node:
    if not isinstance(function := experts.function, ClampedGate):
        return ops.multiply(ops.swish(gate) if function == "silu" else ops.gelu(gate, "tanh"), up)
    opened = ops.swish(ops.minimum(gate, np.float32(function.limit)), np.float32(function.slope))
    return ops.multiply(opened, ops.add(ops.clamp(up, -function.limit, function.limit), np.float32(1)))


def _widen(node: ov.Node) -> ov.Node:
    return ops.convert(node, ov.Type.f32)
