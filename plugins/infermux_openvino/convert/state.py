"""The variables in which a stateful model keeps its keys, values and recurrent state."""

from collections.abc import Sequence

import numpy as np

from infermux_openvino.decode.inputs import parameter
from infermux_openvino.runtime import ops, ov


class Variables:
    def __init__(self, ids: ov.Node) -> None:
        self.beams = parameter("beam_idx", [-1], np.int32)
        self._batch = ops.gather(ops.shape_of(ids), [0], 0)
        self._variables: dict[str, ov.op.util.Variable] = {}
        self.sinks: list[ov.Node] = []

    def read(self, name: str, shape: Sequence[int]) -> ov.Node:
        """`[batch, *shape]`, which starts as zeros. An axis of -1 counts tokens, and starts empty."""
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_shape, info.data_type = name, ov.PartialShape([-1, *shape]), ov.Type.f32
        variable = self._variables[name] = ov.op.util.Variable(info)
        sizes = ops.concat([self._batch, ops.constant(np.maximum(shape, 0, dtype=np.int64))], 0)
        return ops.gather(ops.read_value(ops.broadcast(np.float32(0), sizes), variable), self.beams, 0)

    def write(self, name: str, value: ov.Node) -> None:
        self.sinks.append(ops.assign(value, self._variables[name]))
