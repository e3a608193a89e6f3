"""The core's operations, recorded as a `Program` while their weights are written out."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from infermux.plugin import (
    Activation,
    Architecture,
    Attention,
    Linear,
    Matrix,
    Norm,
    UnsupportedFeatureError,
    require_handled,
)
from infermux_mlc.matrices import pack
from infermux_mlc.program import Format, Heads, Layout, Node, Packing, Program

Write = Callable[[str, NDArray[Any]], None]


def record(architecture: Architecture, weights: Format, layout: Layout, write: Write) -> Program:
    recorder = _Recorder(weights, layout, write)
    architecture.build(recorder)
    if len(recorder.heads) != 1:
        raise UnsupportedFeatureError(
            "This model's layers differ in their attention heads or rotation, which the mlc backend does "
            "not handle. Choose another backend."
        )
    return Program(layout=layout, heads=recorder.heads.pop(), nodes=tuple(recorder.nodes))


class _Recorder:
    """A value is the index of the node that gives it."""

    def __init__(self, weights: Format, layout: Layout, write: Write) -> None:
        self.nodes: list[Node] = []
        self.heads: set[Heads] = set()
        self._weights, self._layout, self._write = weights, layout, write
        self._packings: dict[str, Packing] = {}

    def embedding(self, table: Matrix) -> int:
        packing = self._matrix(table, sensitive=True)
        return self._add(
            Node(operation="embedding", width=packing.inputs, weights=table.name, packing=packing)
        )

    def linear(self, x: int, linear: Linear) -> int:
        require_handled(linear, {"weight", "bias"}, "mlc")
        name, packing = linear.weight.name, self._matrix(linear.weight, sensitive=linear.weight.sensitive)
        y = self._add(
            Node(operation="linear", width=packing.outputs, inputs=(x,), weights=name, packing=packing)
        )
        if linear.bias is None:
            return y
        bias = Node(operation="bias", width=packing.outputs, inputs=(y,), weights=f"bias_{y}")
        return self._add(bias, [linear.bias])

    def norm(self, x: int, norm: Norm) -> int:
        require_handled(norm, {"weight", "epsilon"}, "mlc")
        name, width = f"norm_{len(self.nodes)}", self.nodes[x].width
        node = Node(operation="norm", width=width, inputs=(x,), weights=name, epsilon=float(norm.epsilon))
        return self._add(node, [norm.weight])

    def attention(self, qkv: int, attention: Attention) -> int:
        require_handled(
            attention, {"layer", "heads", "kv_heads", "head_size", "scale", "rope_frequencies"}, "mlc"
        )
        heads = Heads(
            queries=attention.heads,
            keys=attention.kv_heads,
            size=attention.head_size,
            rope_frequencies=tuple(attention.rope_frequencies.tolist()),
        )
        self.heads.add(heads)
        width, scale = heads.queries * heads.size, float(attention.scale)
        return self._add(
            Node(operation="attention", width=width, inputs=(qkv,), layer=attention.layer, scale=scale)
        )

    def activation(self, x: int, activation: Activation) -> int:
        require_handled(activation, {"function", "size"}, "mlc")
        return self._add(Node(operation=activation.function, width=activation.size, inputs=(x,)))

    def add(self, a: int, b: int) -> int:
        return self._add(Node(operation="add", width=self.nodes[a].width, inputs=(a, b)))

    def wanted_rows(self, x: int) -> int:
        return self._add(Node(operation="wanted_rows", width=self.nodes[x].width, inputs=(x,)))

    def _matrix(self, matrix: Matrix, *, sensitive: bool) -> Packing:
        if matrix.name not in self._packings:
            kind: Format = "int8" if self._weights == "int4" and sensitive else self._weights
            packing = Packing(outputs=matrix.shape[0], inputs=matrix.shape[1], format=kind)
            arrays = pack(matrix.load(), packing, self._layout)
            for part, array in zip(packing.parts(self._layout), arrays, strict=True):
                self._write(f"{matrix.name}.{part.name}", array)
            self._packings[matrix.name] = packing
        return self._packings[matrix.name]

    def _add(self, node: Node, vectors: Iterable[NDArray[Any]] = ()) -> int:
        for parameter, vector in zip(node.parameters(self._layout), vectors, strict=False):
            self._write(parameter.name, vector)
        self.nodes.append(node)
        return len(self.nodes) - 1
