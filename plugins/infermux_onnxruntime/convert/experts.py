"""A mixture of experts: one `MoE` or `QMoE` where those can run it, and else a product for each expert."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from infermux.plugin import Activation, ClampedGate, Experts, Linear
from infermux_onnxruntime.convert.matrices import ACCURACY_LEVELS, Recipe, quantized_parts
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter

# The first that divides the experts' widths is used.
_BLOCK_SIZES = {"int8": (64, 32), "int4": (32,)}


@attrs.frozen
class ExpertsWriter:
    _graph: GraphWriter
    _recipe: Recipe
    #: A matrix product without its bias, and a gated activation, each over `[batch, tokens, width]`.
    _linear: Callable[[ir.Value, Linear], ir.Value]
    _activation: Callable[[ir.Value, Activation], ir.Value]

    def write(self, x: ir.Value, scores: ir.Value, experts: Experts) -> ir.Value:
        recipe, widths = self._recipe, experts.down[0].weight.shape
        scores = self._graph.reshape(scores, -1, len(experts.down))
        if experts.function == "gelu_tanh":  # The CPU's fused operators have no GeGLU.
            return self._one_by_one(x, scores, experts)
        if recipe.weights.startswith("float"):
            return self._fused(x, scores, experts, None)
        block_size = next((n for n in _BLOCK_SIZES[recipe.weights] if not any(w % n for w in widths)), None)
        if block_size is None or (recipe.weights, recipe.activations) == ("int8", "float32"):
            return self._one_by_one(x, scores, experts)  # `QMoE` always rounds the inputs of 8-bit weights.
        return self._fused(x, scores, experts, block_size)

    def _fused(self, x: ir.Value, scores: ir.Value, experts: Experts, block_size: int | None) -> ir.Value:
        graph, (width, size) = self._graph, experts.down[0].weight.shape
        gate_beside_up = np.arange(2 * size).reshape(2, size).T.reshape(-1)
        first = self._stack(experts.gate_up, gate_beside_up, block_size)
        second = self._stack(experts.down, np.arange(width), block_size)
        attributes: dict[str, Any] = {
            "domain": MICROSOFT,
            "k": experts.chosen,
            "normalize_routing_weights": 1,
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
        }
        if isinstance(gate := experts.function, ClampedGate):
            attributes |= {"activation_alpha": float(gate.slope), "swiglu_limit": float(gate.limit)}
            attributes["activation_beta"] = 1.0
        biases = self._biases(experts.gate_up, gate_beside_up), self._biases(experts.down, np.arange(width))
        if block_size is None:
            y = graph.op("MoE", x, scores, *first, biases[0], *second, biases[1], **attributes)
        else:
            y = graph.op(
                "QMoE",
                *(x, scores, *first[:2], biases[0], *second[:2], biases[1]),
                *(None, None, None, *first[2:], *second[2:]),
                expert_weight_bits=self._recipe.bits,
                block_size=block_size,
                weights_prepacked=0,
                accuracy_level=ACCURACY_LEVELS[self._recipe.activations],
                **attributes,
            )
        if experts.normalizes:
            return y
        share = graph.op("ReduceSum", self._choose(scores, experts)[0], graph.integers([1]))
        return graph.op("Reshape", graph.op("Mul", graph.reshape(y, -1, width), share), graph.op("Shape", x))

    def _stack(self, linears: Sequence[Linear], rows: NDArray[Any], block_size: int | None) -> list[ir.Value]:
        """Each part of the stored weights, with a first axis of experts. One is in float32 at a time."""
        stacks: list[NDArray[Any]] = []
        for index, linear in enumerate(linears):
            weights = linear.weight.load()[rows]
            if block_size is None:
                parts = [self._recipe.stored_floats(weights)]
            else:
                parts = quantized_parts(weights, self._recipe.bits, block_size, self._recipe)
            stacks = stacks or [np.empty((len(linears), len(rows), p[0].size), p.dtype) for p in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part.reshape(len(rows), -1)
        values = [self._graph.constant(stack) for stack in stacks]
        return [self._graph.cast(values[0], np.float32)] if self._recipe.weights == "float16" else values

    def _biases(self, linears: Sequence[Linear], rows: NDArray[Any] | slice) -> ir.Value | None:
        biases = [linear.bias[rows] for linear in linears if linear.bias is not None]
        return self._graph.constant(np.stack(biases)) if biases else None

    def _one_by_one(self, x: ir.Value, scores: ir.Value, experts: Experts) -> ir.Value:
        """With the tokens sorted by expert. A product of no rows reads no weights."""
        graph, (width, size) = self._graph, experts.down[0].weight.shape
        weights, chosen = self._choose(scores, experts)
        owners, order = self._sort(graph.reshape(chosen, -1))
        nobody = graph.integers([0] * len(experts.down))
        ones = graph.op("Expand", graph.integers(1), graph.op("Shape", owners))
        counts = graph.op("ScatterElements", nobody, owners, ones, reduction="add")

        def through(linears: Sequence[Linear], rows: ir.Value) -> ir.Value:
            shares = graph.ops("Split", rows, counts, outputs=len(linears), axis=1)
            products = map(self._linear, shares, (attrs.evolve(linear, bias=None) for linear in linears))
            y, biases = graph.op("Concat", *products, axis=1), self._biases(linears, slice(None))
            return graph.op("Add", y, graph.op("Gather", biases, owners)) if biases else y

        tokens = graph.op("Div", order, graph.integers(experts.chosen))
        y = through(experts.gate_up, graph.op("Gather", graph.reshape(x, 1, -1, width), tokens, axis=1))
        if isinstance(experts.function, ClampedGate):
            y = self._clamped(y, experts.function, size)
        else:
            y = self._activation(y, Activation(function=experts.function, size=size))
        y = graph.op("Gather", through(experts.down, y), self._sort(order)[1], axis=1)
        by_token = graph.reshape(y, -1, experts.chosen, width)
        mixed = graph.op("MatMul", graph.reshape(weights, -1, 1, experts.chosen), by_token)
        return graph.op("Reshape", mixed, graph.op("Shape", x))

    def _choose(self, scores: ir.Value, experts: Experts) -> Sequence[ir.Value]:
        """The weights and the numbers of each token's experts."""
        graph, count = self._graph, self._graph.integers([experts.chosen])
        if not experts.normalizes:
            return graph.ops("TopK", graph.op("Softmax", scores), count, outputs=2)
        best, chosen = graph.ops("TopK", scores, count, outputs=2)
        return graph.op("Softmax", best), chosen

    def _sort(self, numbers: ir.Value) -> Sequence[ir.Value]:
        """They in ascending order, and where each came from."""
        return self._graph.ops("TopK", numbers, self._graph.op("Shape", numbers), outputs=2, largest=0)

    def _clamped(self, x: ir.Value, function: ClampedGate, size: int) -> ir.Value:
        graph = self._graph
        low, high, one = (
            graph.constant(np.array(n, np.float32)) for n in (-function.limit, function.limit, 1)
        )
        gate, up = graph.split(x, [size, size])
        gate = graph.op(
            "QuickGelu", graph.op("Min", gate, high), domain=MICROSOFT, alpha=float(function.slope)
        )
        return graph.op("Mul", gate, graph.op("Add", graph.op("Clip", up, low, high), one))
