"""Builds float32 ONNX from a checkpoint, with only operators that ONNX Runtime and OpenVINO both run.

onnx-ir is slow to import, so import this only when there is something to convert.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint

Value = ir.Value
Shape = Sequence[int | str]

_MICROSOFT = "com.microsoft"
_OPSETS = {"": 21, _MICROSOFT: 1}
# Smaller constants stay in the graph, where shape inference can read them.
_INLINE_BYTES = 1024
_PAGE_BYTES = 4096


class GraphWriter:
    """A graph whose weights go straight to disk, so that memory never holds them all."""

    def __init__(self, data: BinaryIO) -> None:
        """`data` is the open file of external data, which lies beside the graph."""
        self._data = data
        #: What has been written, for any change that these methods do not make.
        self.graph: ir.Graph = ir.Graph([], [], nodes=[], opset_imports=_OPSETS, name="main")
        self._numbers = itertools.count()

    def input(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Value:
        value = ir.Value(name=name, type=_tensor_type(dtype), shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        return value

    def output(self, value: Value, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> None:
        value.name, value.type, value.shape = name, _tensor_type(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def constant(self, array: NDArray[Any]) -> Value:
        name, shape = f"constant_{next(self._numbers)}", ir.Shape(array.shape)
        tensor: ir.TensorProtocol = ir.Tensor(array, name=name)
        if array.nbytes > _INLINE_BYTES:
            self._data.write(bytes(-self._data.tell() % _PAGE_BYTES))  # Aligned, so that it can be mapped.
            file, offset = Path(self._data.name).name, self._data.tell()
            self._data.write(np.ascontiguousarray(array).data)
            tensor = ir.ExternalTensor(file, offset, array.nbytes, tensor.dtype, shape=shape, name=name)
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)
        self.graph.register_initializer(value)
        return value

    def integers(self, values: int | Sequence[int]) -> Value:
        return self.constant(np.array(values, np.int64))

    def op(self, name: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        return self.ops(name, *inputs, outputs=1, domain=domain, **attributes)[0]

    def ops(
        self, name: str, *inputs: Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> Sequence[Value]:
        node = ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        return node.outputs

    def save(self, path: Path) -> None:
        ir.save(ir.Model(self.graph, ir_version=10, producer_name="infermux"), path)


class OnnxBuilder(GraphWriter):
    """Layers by their names in the checkpoint, which holds `NAME.weight` and may hold `NAME.bias`."""

    def __init__(self, data: BinaryIO, checkpoint: Checkpoint) -> None:
        super().__init__(data)
        self.checkpoint = checkpoint

    def read(self, name: str, *shape: int) -> Floats:
        return self.checkpoint.tensor(name, shape)

    def weight(self, name: str, *shape: int) -> Value:
        return self.constant(self.read(name, *shape))

    def add(self, left: Value, right: Value) -> Value:
        return self.op("Add", left, right)

    def reshape(self, x: Value, *shape: int) -> Value:
        """A size of 0 keeps that axis as it is, and -1 takes what is left."""
        return self.op("Reshape", x, self.integers(shape))

    def transpose(self, x: Value, *axes: int) -> Value:
        return self.op("Transpose", x, perm=axes)

    def linear(self, x: Value, name: str, inputs: int, outputs: int, *, scale: float = 1.0) -> Value:
        matrix = self.read(f"{name}.weight", outputs, inputs)
        product = self.op("MatMul", x, self.constant(matrix.T * scale))
        bias = self._bias(name, outputs, scale)
        return product if bias is None else self.add(product, bias)

    def layer_norm(self, x: Value, name: str, size: int, epsilon: float = 1e-5) -> Value:
        scale = self.weight(f"{name}.weight", size)
        return self.op("LayerNormalization", x, scale, self._bias(name, size), axis=-1, epsilon=epsilon)

    def gelu(self, x: Value, *, tanh: bool = False) -> Value:
        return self.op("Gelu", x, approximate="tanh" if tanh else "none")

    def conv(self, x: Value, name: str, shape: Sequence[int], *, stride: int = 1, padding: int = 0) -> Value:
        """Over `[batch, channels, ...]`, with a weight of `shape`: outputs, inputs, then the kernel."""
        axes = len(shape) - 2
        weight, bias = self.weight(f"{name}.weight", *shape), self._bias(name, shape[0])
        return self.op("Conv", x, weight, bias, strides=[stride] * axes, pads=[padding] * 2 * axes)

    def attention(self, queries: Value, keys: Value, values: Value, heads: int) -> Value:
        """Unmasked attention over `[batch, positions, heads * size]`, as both runtimes' fused kernel."""
        return self.op("MultiHeadAttention", queries, keys, values, domain=_MICROSOFT, num_heads=heads)

    def self_attention(self, x: Value, name: str, size: int, heads: int) -> Value:
        """`attention` between the layers `q_proj`, `k_proj` and `v_proj` under `name`, and its `out_proj`."""
        queries, keys, values = (self.linear(x, f"{name}.{part}_proj", size, size) for part in "qkv")
        return self.linear(self.attention(queries, keys, values, heads), f"{name}.out_proj", size, size)

    def _bias(self, name: str, size: int, scale: float = 1.0) -> Value | None:
        name = f"{name}.bias"
        return self.constant(self.read(name, size) * scale) if name in self.checkpoint else None


@contextmanager
def building(path: Path, checkpoint: Checkpoint) -> Iterator[OnnxBuilder]:
    """Saves what is built as `path`, with its weights beside it."""
    with path.with_name(f"{path.name}.data").open("wb") as data:
        builder = OnnxBuilder(data, checkpoint)
        yield builder
    builder.save(path)


def _tensor_type(dtype: DTypeLike) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
