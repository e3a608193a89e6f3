"""Builds an ONNX graph whose weights go straight to disk, so that memory never holds them all."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

MICROSOFT = "com.microsoft"
_OPSETS = {"": 21, MICROSOFT: 1}
# Smaller constants stay in the graph, where shape inference can read them.
_INLINE_BYTES = 1024
_PAGE_BYTES = 4096


class GraphWriter:
    def __init__(self, data: BinaryIO) -> None:
        """`data` is the open file of external data, which lies beside the graph."""
        self._data = data
        self._graph = ir.Graph([], [], nodes=[], opset_imports=_OPSETS, name="main")
        self._inputs: dict[str, ir.Value] = {}
        self._numbers = itertools.count()

    def input(self, name: str, data_type: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        """The first call with a name adds it to the graph."""
        if name not in self._inputs:
            self._inputs[name] = ir.Value(name=name, type=ir.TensorType(data_type), shape=ir.Shape(shape))
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, value: ir.Value, name: str, data_type: ir.DataType, shape: Sequence[int | str]) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(data_type), ir.Shape(shape)
        self._graph.outputs.append(value)

    def constant(self, array: NDArray[Any]) -> ir.Value:
        name = f"constant_{next(self._numbers)}"
        tensor: ir.TensorProtocol = ir.Tensor(array, name=name)
        if array.nbytes > _INLINE_BYTES:
            self._data.write(bytes(-self._data.tell() % _PAGE_BYTES))  # Aligned, so that it can be mapped.
            offset = self._data.tell()
            self._data.write(np.ascontiguousarray(array).data)
            tensor = ir.ExternalTensor(
                Path(self._data.name).name,
                offset,
                array.nbytes,
                tensor.dtype,
                shape=ir.Shape(array.shape),
                name=name,
            )
        value = ir.Value(
            name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape)
        )
        self._graph.register_initializer(value)
        return value

    def integers(self, values: int | Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def op(self, name: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.ops(name, *inputs, outputs=1, domain=domain, **attributes)[0]

    def ops(
        self, name: str, *inputs: ir.Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        node = ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return node.outputs

    def fuse_residual_norms(self) -> None:
        """Make one operator of each sum and the norm that reads it. The runtime does not, for this norm."""
        for norm in [node for node in self._graph if node.op_type == "SimplifiedLayerNormalization"]:
            total, weight = norm.inputs
            if total and (add := total.producer()) and add.op_type == "Add":
                inputs, epsilon = [*add.inputs, weight], {"epsilon": norm.attributes["epsilon"]}
                if any(value and value.is_initializer() for value in add.inputs):
                    continue  # A bias, which is not of the same shape.
                fused = ir.node(f"Skip{norm.op_type}", inputs, epsilon, domain=MICROSOFT, num_outputs=4)
                self._graph.insert_after(add, fused)
                fused.outputs[1].name = fused.outputs[2].name = ""
                norm.outputs[0].replace_all_uses_with(fused.outputs[0])
                total.replace_all_uses_with(fused.outputs[3])
                self._graph.remove([norm, add], safe=True)

    def save(self, path: Path) -> None:
        ir.save(ir.Model(self._graph, ir_version=10, producer_name="infermux"), path)
