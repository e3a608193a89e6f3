"""The core's operations as OpenVINO nodes. Values are `[batch, tokens, width]`.

The graph is stateful, with optimum-intel's input names, so that one file serves every device and both caches.
"""

import numpy as np

from infermux.plugin import Activation, Architecture, Attention, Linear, Matrix, Norm, require_handled
from infermux_openvino.convert.attention import AttentionLayers, normalize
from infermux_openvino.convert.matrices import MatrixStore
from infermux_openvino.convert.spreading import IS_SPREAD, spread
from infermux_openvino.decode.adapters import MASK, adapter_parameters, adapter_product
from infermux_openvino.decode.inputs import REPLACED, REPLACEMENTS, ROWS, parameter
from infermux_openvino.decode.paged import note_windows
from infermux_openvino.decode.rows import flatten, pick_rows
from infermux_openvino.runtime import ops, ov

_ACTIVATIONS = {"silu": ops.swish, "gelu_tanh": lambda x: ops.gelu(x, "tanh")}


def build_model(architecture: Architecture, store: MatrixStore) -> ov.Model:
    operations = OpenVINOOperations(store)
    logits = architecture.build(operations)
    logits.get_tensor().set_names({"logits"})
    layers = operations.layers
    model = ov.Model([ops.result(logits)], layers.sinks, operations.parameters + layers.parameters, "decoder")
    note_windows(model, layers.windows)
    if store.spreads:
        model.set_rt_info(True, IS_SPREAD)
    return model


class OpenVINOOperations:
    def __init__(self, store: MatrixStore) -> None:
        self._store = store
        self._ids = parameter("input_ids", [-1, -1], np.int64)
        self._rows = parameter(ROWS, [-1], np.int64)
        self._adapter_mask: ov.Node | None = None
        self._rows_are_picked = False
        self._matrices: dict[str, Matrix] = {}  # By the name of the node that multiplies with each.
        self.parameters = [self._ids, self._rows]
        self.layers = AttentionLayers(self._ids)

    def embedding(self, table: Matrix) -> ov.Output:
        # A lookup is cheap, and the head may share it.
        node, is_spread = self._store.get(table, few_rows=True)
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
        node, is_spread = self._store.get(linear.weight, few_rows=self._rows_are_picked)
        product = ops.matmul(spread(x) if is_spread else x, node, False, True)
        self._matrices[product.get_name()] = linear.weight
        if linear.bias is not None:
            product = ops.add(product, linear.bias[None, None])
        if linear.lora_rank:
            product = ops.add(product, self._adapted(x, linear.weight, linear.lora_rank))
        return product.output(0)

    def norm(self, x: ov.Output, norm: Norm) -> ov.Output:
        return normalize(x, norm)

    def attention(self, qkv: ov.Output, attention: Attention) -> ov.Output:
        return self.layers.attend(qkv, attention)

    def activation(self, x: ov.Output, activation: Activation) -> ov.Output:
        require_handled(activation, ("function", "size"), "openvino")
        gate, up = self._separate_products(x) or ops.variadic_split(x, -1, [activation.size] * 2).outputs()
        return ops.multiply(_ACTIVATIONS[activation.function](gate), up).output(0)

    def add(self, a: ov.Output, b: ov.Output) -> ov.Output:
        return ops.add(a, b).output(0)

    def wanted_rows(self, x: ov.Output) -> ov.Output:
        self._rows_are_picked = True
        return pick_rows(x, self._rows)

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
