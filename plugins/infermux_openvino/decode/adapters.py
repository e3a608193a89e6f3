"""LoRA adapters as inputs of the graph, beside the one copy of the base weights.

The adapters of a call are stacked, and a mask leaves each token the product of its own. So sessions with
different adapters, or none, share one pass over the base weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import Adapter, Floats, Matrix, Step
from infermux_openvino.decode.inputs import LORA, parameter
from infermux_openvino.runtime import ops, ov

#: `[tokens, adapters, 1]`: 1 at a token's own adapter.
MASK = f"{LORA}mask"
_DOWN, _UP = f"{LORA}down.", f"{LORA}up."


def adapter_parameters(weight: Matrix, rank: int) -> tuple[ov.Node, ov.Node]:
    outputs, inputs = weight.shape
    down = parameter(_DOWN + weight.name, [-1, rank, inputs], np.float32)
    return down, parameter(_UP + weight.name, [outputs, -1, rank], np.float32)


def adapter_product(x: ov.Output, down: ov.Node, up: ov.Node, mask: ov.Node) -> ov.Node:
    _, rank, inputs = down.partial_shape
    low = ops.matmul(x, ops.reshape(down, [-1, inputs.get_length()], special_zero=False), False, True)
    columns = ops.reshape(ops.tile(mask, [1, 1, rank.get_length()]), ops.shape_of(low), special_zero=False)
    return ops.matmul(ops.multiply(low, columns), ops.reshape(up, [0, -1], special_zero=True), False, True)


class AdapterStack:
    """The adapters that one request holds. They are stacked again only when a call needs others."""

    def __init__(self, request: ov.InferRequest, inputs: Mapping[str, ov.ConstOutput]) -> None:
        self._request = request
        names = [name.removeprefix(_DOWN) for name in inputs if name.startswith(_DOWN)]
        self._ports = {name: (inputs[_DOWN + name], inputs[_UP + name]) for name in names}
        self._digests: list[str] | None = None
        self._shared: dict[tuple[str, int], Floats] = {}  # A request does not keep its inputs' memory alive.

    def feeds(self, steps: Sequence[Step[Any]]) -> dict[str, ArrayLike]:
        if not self._ports:
            return {}
        owners = [step.cache.spec.adapter for step in steps]
        adapters = {adapter.digest: adapter for adapter in owners if adapter}
        digests = sorted(adapters)
        if digests != self._digests:
            self._digests = None  # Until all of them are set.
            self._stack([adapters[digest] for digest in digests])
            self._digests = digests
        mask = np.zeros((len(steps), len(digests) or 1, 1), np.float32)
        for row, owner in zip(mask, owners, strict=True):
            if owner:
                row[digests.index(owner.digest)] = 1
        return {MASK: mask.repeat([len(step.tokens) for step in steps], axis=0)}

    def _stack(self, adapters: Sequence[Adapter]) -> None:
        for name, ports in self._ports.items():
            for axis, port in enumerate(ports):
                stack = _stacked([adapter.matrices[name][axis] for adapter in adapters], axis, port)
                self._request.set_tensor(port, ov.Tensor(stack, shared_memory=True))
                self._shared[name, axis] = stack


def _stacked(matrices: Sequence[Floats], axis: int, port: ov.ConstOutput) -> Floats:
    if not matrices:
        return np.zeros(
            [size.get_length() if size.is_static else 1 for size in port.partial_shape], np.float32
        )
    stack = np.expand_dims(matrices[0], axis) if len(matrices) == 1 else np.stack(matrices, axis)
    return np.require(stack, np.float32, ["C", "W"])
