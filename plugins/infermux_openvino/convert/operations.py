"""The core's operations as OpenVINO nodes. Values are `[batch, tokens, width]`.

The graph is stateful, with optimum-intel's input names, so that one file serves every device and both caches.
"""

from collections.abc import Callable, Sequence

import numpy as np

from infermux.plugin import (
    Activation,
    Architecture,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Floats,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    SelectiveScan,
    UnsupportedFeatureError,
    require_handled,
)
from infermux_openvino.convert.attention import AttentionLayers, normalize
from infermux_openvino.convert.experts import ExpertLayers
from infermux_openvino.convert.matrices import MatrixStore
from infermux_openvino.convert.recurrence import RecurrentLayers
from infermux_openvino.convert.spreading import IS_SPREAD, STREAM_IS_SPREAD, spread
from infermux_openvino.convert.stored_blocks import HAS_STORED_BLOCKS, BlockStore
from infermux_openvino.decode.adapters import MASK, adapter_parameters, adapter_product
from infermux_openvino.decode.inputs import REPLACED, REPLACEMENTS, ROWS, parameter
from infermux_openvino.decode.paging import note_windows
from infermux_openvino.decode.rows import flatten, pick_rows
from infermux_openvino.runtime import ops, ov

_FUNCTIONS: dict[Function, Callable[[ov.Output], ov.Node]] = {
    "silu": ops.swish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
}


def build_model(architecture: Architecture, store: MatrixStore) -> ov.Model:
    operations = _DecoderOperations(store)
    logits = architecture.build(operations)
    logits.get_tensor().set_names({"logits"})
    layers = operations.layers
    parameters = operations.parameters + layers.parameters + store.file.parameters
    model = ov.Model([ops.result(logits)], layers.variables.sinks, parameters, "decoder")
    note_windows(model, layers.windows)
    if operations.blocks.is_used:
        model.set_rt_info(True, HAS_STORED_BLOCKS)
    if store.spreads:
        model.set_rt_info(True, IS_SPREAD)
    if store.stream_is_spread:
        model.set_rt_info(True, STREAM_IS_SPREAD)
    return model


class OpenVINOOperations:
    def __init__(self, store: MatrixStore) -> None:
        self._store = store
        self.blocks = BlockStore(enabled=store.spreads)
        self._ids = parameter("input_ids", [-1, -1], np.int64)
        self._rows = parameter(ROWS, [-1], np.int64)
        self._adapter_mask: ov.Node | None = None
        self._rows_are_picked = False
        self._matrices: dict[str, Matrix] = {}  # By the name of the node that multiplies with each.
        self._norms: set[str] = set()  # The names of their nodes.
        self.parameters = [self._ids, self._rows]
        self.layers = AttentionLayers(self._ids)

    def embedding(self, table: Matrix) -> ov.Output:
        if (kept := self.blocks.look_up(table, self._ids)) is not None:
            return kept
        # A lookup is cheap, and the head may share it.
        node, is_spread = self._store.get(table, few_rows=True, reads_stream=True)
        rows = ops.gather(node, self._ids, 0).output(0)
        return spread(rows) if is_spread else rows

    def replace_rows(self, x: ov.Output) -> ov.Output:
        width = x.get_partial_shape()[-1].get_length()
        positions = parameter(REPLACED, [-1], np.int64)
        rows = parameter(REPLACEMENTS, [-1, width], np.float32)
        self.parameters += [positions, rows]
        replaced = ops.scatter_update(flatten(x), positions, ops.unsqueeze(rows, 0), 1)
        return ops.reshape(replaced, ops.shape_of(x), special_zero=False).output(0)

    def linear(self, x: ov.Output, linear: Linear) -> ov.Output:
        require_handled(linear, ("weight", "bias", "lora_rank"), "openvino")
        if (product := self.blocks.multiply(x, linear.weight)) is None:
            reads_stream = x.get_node().get_name() in self._norms
            node, is_spread = self._store.get(
                linear.weight, few_rows=self._rows_are_picked, reads_stream=reads_stream
            )
            product = ops.matmul(spread(x) if is_spread else x, node, False, True)
            self._matrices[product.get_name()] = linear.weight
        if linear.bias is not None:
            product = ops.add(product, linear.bias[None, None])
        if linear.lora_rank:
            product = ops.add(product, self._adapted(x, linear.weight, linear.lora_rank))
        return product.output(0)

    def norm(self, x: ov.Output, norm: Norm) -> ov.Output:
        normal = normalize(x, norm)
        self._norms.add(normal.get_node().get_name())
        return normal

    def attention(self, qkv: ov.Output, attention: Attention) -> ov.Output:
        return self.layers.attend(qkv, attention)

    def activation(self, x: ov.Output, activation: Activation) -> ov.Output:
        require_handled(activation, ("function", "size"), "openvino")
        gate, up = self._separate_products(x) or ops.variadic_split(x, -1, [activation.size] * 2).outputs()
        return self.multiply(self.apply(gate, activation.function), up)

    def add(self, a: ov.Output, b: ov.Output) -> ov.Output:
        return ops.add(a, b).output(0)

    def wanted_rows(self, x: ov.Output) -> ov.Output:
        self._rows_are_picked = True
        return pick_rows(x, self._rows)

    def apply(self, x: ov.Output, function: Function) -> ov.Output:
        return _FUNCTIONS[function](x).output(0)

    def multiply(self, a: ov.Output, b: ov.Output) -> ov.Output:
        return ops.multiply(a, b).output(0)

    def scale(self, x: ov.Output, factor: float) -> ov.Output:
        return ops.multiply(x, np.full((1, 1, 1), factor, np.float32)).output(0)

    def scale_by_position(self, x: ov.Output, growth: float, period: int) -> ov.Output:
        # Divided as integers, since a GPU may hold floats in 16 bits.
        periods = ops.convert(ops.divide(self.layers.positions, np.int64(period)), ov.Type.f32)
        grown = ops.multiply(ops.log(ops.add(periods, np.float32(1))), np.float32(growth))
        return self.multiply(x, ops.unsqueeze(ops.add(grown, np.float32(1)), 2))

    def columns(self, x: ov.Output, start: int, stop: int) -> ov.Output:
        return ops.slice(x, [start], [stop], [1], [2]).output(0)

    def concatenate(self, parts: Sequence[ov.Output]) -> ov.Output:
        return ops.concat(list(parts), 2).output(0)

    def grouped_norm(self, x: ov.Output, norm: Norm, width: int) -> ov.Output:
        return _joined(normalize(_grouped(x, len(norm.weight), width), norm), width)

    def weigh(self, x: ov.Output, weights: Floats) -> ov.Output:
        return ops.multiply(x, weights[None, None]).output(0)

    def multiply_groups(self, x: ov.Output, factors: ov.Output, size: int, width: int) -> ov.Output:
        return _joined(self.multiply(_grouped(x, size, width), _grouped(factors, 1, width // size)), width)

    def grouped_columns(self, x: ov.Output, start: int, stop: int, size: int, width: int) -> ov.Output:
        kept = ops.slice(_grouped(x, size, width), [start], [stop], [1], [3]).output(0)
        return _joined(kept, width // size * (stop - start))

    def layer_norm(self, x: ov.Output, norm: LayerNorm) -> ov.Output:
        normal = ops.mvn(x, [2], True, norm.epsilon, "inside_sqrt")
        return ops.add(ops.multiply(normal, norm.weight[None, None]), norm.bias[None, None]).output(0)

    def _separate_products(self, x: ov.Output) -> list[ov.Output]:
        """The halves of a plain product. Splitting it would copy it, which slows a prompt down."""
        product = x.get_node()
        matrix = self._matrices.get(product.get_name())
        halves = self._store.halves(matrix) if matrix else []
        return [ops.matmul(product.input_value(0), half, False, True).output(0) for half in halves]

    def _adapted(self, x: ov.Output, weight: Matrix, rank: int) -> ov.Node:
        if self._adapter_mask is None:
            self._adapter_mask = parameter(MASK, [-1, -1, 1], np.float32)
            self.parameters.append(self._adapter_mask)
        down, up = adapter_parameters(weight, rank)
        self.parameters += [down, up]
        mask = ops.gather(self._adapter_mask, self._rows, 0) if self._rows_are_picked else self._adapter_mask
        return adapter_product(x, down, up, mask)


class _DecoderOperations(OpenVINOOperations):
    """With those that an encoder has no use for."""

    def __init__(self, store: MatrixStore) -> None:
        super().__init__(store)
        self._recurrent = RecurrentLayers(self.layers.variables)
        self._experts = ExpertLayers(store.weights, store.file)

    def sink_attention(self, qkv: ov.Output, attention: Attention, sinks: Floats) -> ov.Output:
        self._refuse_on_npu("sink_attention")
        return self.layers.attend(qkv, attention, sinks)

    def shared_attention(self, queries: ov.Output, attention: Attention) -> ov.Output:
        self._refuse_on_npu("shared_attention")
        return self.layers.attend_again(queries, attention)

    def convolution(self, x: ov.Output, convolution: Convolution) -> ov.Output:
        self._refuse_on_npu("convolution")
        return self._recurrent.convolve(x, convolution)

    def delta_rule(
        self, qkv: ov.Output, steps: ov.Output, strengths: ov.Output, rule: DeltaRule
    ) -> ov.Output:
        self._refuse_on_npu("delta_rule")
        return self._recurrent.delta_rule(qkv, steps, strengths, rule)

    def selective_scan(self, xbc: ov.Output, steps: ov.Output, scan: SelectiveScan) -> ov.Output:
        self._refuse_on_npu("selective_scan")
        return self._recurrent.scan(xbc, steps, scan)

    def experts(self, x: ov.Output, scores: ov.Output, experts: Experts) -> ov.Output:
        self._refuse_on_npu("experts")
        return self._experts.mix(x, scores, experts)

    def _refuse_on_npu(self, operation: str) -> None:
        if self._store.for_npu:
            raise UnsupportedFeatureError(
                f"This model needs the operation {operation}, which openvino lacks on an NPU. "
                "Use another device."
            )


def _grouped(x: ov.Output, size: int, width: int) -> ov.Output:
    return ops.reshape(x, [0, 0, width // size, size], special_zero=True).output(0)


def _joined(groups: ov.Output, width: int) -> ov.Output:
    return ops.reshape(groups, [0, 0, width], special_zero=True).output(0)
