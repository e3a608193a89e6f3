"""The core's operations, recorded as a `Program` while their weights are written out."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.plugin import (
    Activation,
    Architecture,
    Attention,
    Floats,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    UnsupportedFeatureError,
    require_handled,
)
from infermux_mlc.convert.matrices import pack
from infermux_mlc.format.program import LONG, Format, Heads, Layout, Node, Packing, Program

Write = Callable[[str, NDArray[Any]], None]

_ATTENTION_FIELDS = {"layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm"}
_ATTENTION_FIELDS |= {"rope_frequencies", "long_rope_frequencies", "rotary_size", "rope_scale"}


def record(architecture: Architecture, weights: Format, layout: Layout, write: Write) -> Program:
    recorder = Recorder(weights, layout, write)
    architecture.build(recorder)
    if len(recorder.heads) != 1:
        raise UnsupportedFeatureError(
            "This model's layers differ in their attention heads, which the mlc backend does not handle. "
            "Choose another backend."
        )
    return Program(layout=layout, heads=recorder.heads.pop(), nodes=tuple(recorder.nodes))


class Recorder:
    """A value is the index of the node that gives it."""

    def __init__(self, weights: Format, layout: Layout, write: Write) -> None:
        self.nodes: list[Node] = []
        self.heads: set[Heads] = set()
        self._weights, self._layout, self._write = weights, layout, write
        self._packings: dict[str, Packing] = {}
        self._known_angles: dict[object, int] = {}

    def embedding(self, table: Matrix) -> int:
        packing = self._matrix(table, sensitive=True)
        return self._add(
            Node(operation="embedding", width=packing.inputs, weights=table.name, packing=packing)
        )

    def replace_rows(self, x: int) -> int:
        """The decoder does it, between the library's `embed` and the rest."""
        if self.nodes[x].operation != "embedding":
            raise UnsupportedFeatureError(
                "This model takes an image's rows after its first operations, which the mlc backend does "
                "not handle. Choose another backend."
            )
        return x

    def linear(self, x: int, linear: Linear) -> int:
        require_handled(linear, {"weight", "bias", "lora_rank"}, "mlc")
        name, packing = linear.weight.name, self._matrix(linear.weight, sensitive=linear.weight.sensitive)
        width = packing.outputs
        y = self._add(Node(operation="linear", width=width, inputs=(x,), weights=name, packing=packing))
        if linear.bias is not None:
            y = self._add(Node(operation="bias", width=width, inputs=(y,)), linear.bias)
        if linear.lora_rank:
            narrow = self._adapter_matrix(x, f"{name}.down", linear.lora_rank)
            y = self.add(y, self._adapter_matrix(narrow, f"{name}.up", width))
        return y

    def norm(self, x: int, norm: Norm) -> int:
        node = Node(operation="norm", width=self.nodes[x].width, inputs=(x,), epsilons=_epsilons([norm]))
        return self._add(node, norm.weight)

    def attention(self, qkv: int, attention: Attention) -> int:
        require_handled(attention, _ATTENTION_FIELDS, "mlc")
        heads = Heads(queries=attention.heads, keys=attention.kv_heads, size=attention.head_size)
        self.heads.add(heads)
        node = Node(
            operation="attention",
            width=heads.queries * heads.size,
            inputs=(self._rotate(qkv, attention),),
            layer=attention.layer,
            window=attention.window,
        )
        return self._add(node)

    def activation(self, x: int, activation: Activation) -> int:
        require_handled(activation, {"function", "size"}, "mlc")
        return self._add(Node(operation=activation.function, width=activation.size, inputs=(x,)))

    def add(self, a: int, b: int) -> int:
        return self._add(Node(operation="add", width=self.nodes[a].width, inputs=(a, b)))

    def wanted_rows(self, x: int) -> int:
        return self._add(Node(operation="wanted_rows", width=self.nodes[x].width, inputs=(x,)))

    def apply(self, x: int, function: Function) -> int:
        return self._add(Node(operation="apply", width=self.nodes[x].width, inputs=(x,), function=function))

    def multiply(self, a: int, b: int) -> int:
        return self._add(Node(operation="multiply", width=self.nodes[a].width, inputs=(a, b)))

    def scale(self, x: int, factor: float) -> int:
        return self._add(Node(operation="scale", width=self.nodes[x].width, inputs=(x,), scale=factor))

    def scale_by_position(self, x: int, growth: float, period: int) -> int:
        width = self.nodes[x].width
        return self._add(
            Node(operation="scale_by_position", width=width, inputs=(x,), scale=growth, period=period)
        )

    def columns(self, x: int, start: int, stop: int) -> int:
        widths = (self.nodes[x].width,)
        return self._add(
            Node(operation="columns", width=stop - start, inputs=(x,), start=start, input_widths=widths)
        )

    def concatenate(self, parts: Sequence[int]) -> int:
        widths = tuple(self.nodes[part].width for part in parts)
        return self._add(
            Node(operation="concatenate", width=sum(widths), inputs=tuple(parts), input_widths=widths)
        )

    def grouped_norm(self, x: int, norm: Norm, width: int) -> int:
        return self.norm(x, norm)  # Its kernel takes as many values at a time as it has weights.

    def layer_norm(self, x: int, norm: LayerNorm) -> int:
        node = Node(
            operation="layer_norm", width=self.nodes[x].width, inputs=(x,), epsilons=(float(norm.epsilon),)
        )
        return self._add(node, np.concatenate([norm.weight, norm.bias]))

    def _matrix(self, matrix: Matrix, *, sensitive: bool) -> Packing:
        if matrix.name not in self._packings:
            kind: Format = "int8" if self._weights == "int4" and sensitive else self._weights
            packing = Packing(outputs=matrix.shape[0], inputs=matrix.shape[1], format=kind)
            arrays = pack(matrix.load(), packing, self._layout)
            for part, array in zip(packing.parts(self._layout), arrays, strict=True):
                self._write(f"{matrix.name}.{part.name}", array)
            self._packings[matrix.name] = packing
        return self._packings[matrix.name]

    def _adapter_matrix(self, x: int, name: str, outputs: int) -> int:
        packing = Packing(outputs=outputs, inputs=self.nodes[x].width, format="float32")
        node = Node(operation="linear", width=outputs, inputs=(x,), weights=name, packing=packing)
        return self._add(attrs.evolve(node, from_adapter=True))

    def _rotate(self, qkv: int, attention: Attention) -> int:
        norms = [norm for norm in (attention.query_norm, attention.key_norm) if norm]
        angles = self._angles(attention)
        node = Node(
            operation="rotate",
            width=self.nodes[qkv].width,
            inputs=(qkv, angles),
            rotary_size=self.nodes[angles].width,
            epsilons=_epsilons(norms),
            scale=float(attention.scale),
        )
        return self._add(node, np.concatenate([norm.weight for norm in norms]) if norms else None)

    def _angles(self, attention: Attention) -> int:
        short, long = attention.rope_frequencies, attention.long_rope_frequencies
        scale = 1.0 if attention.rope_scale is None else float(attention.rope_scale)
        key = (short.tobytes(), None if long is None else long.tobytes(), scale)
        if key not in self._known_angles:
            width = attention.rotary_size or attention.head_size
            self._known_angles[key] = self._add(Node(operation="angles", width=width, scale=scale), short)
            if long is not None:
                self._write(f"{self.nodes[-1].weights}{LONG}", np.asarray(long, np.float32))
        return self._known_angles[key]

    def _add(self, node: Node, vector: Floats | None = None) -> int:
        if vector is not None:
            name = f"{node.operation}_{len(self.nodes)}"
            node = attrs.evolve(node, weights=name, vector_length=len(vector))
            self._write(name, np.asarray(vector, np.float32))
        self.nodes.append(node)
        return len(self.nodes) - 1


def _epsilons(norms: Sequence[Norm]) -> tuple[float, ...]:
    for norm in norms:
        require_handled(norm, {"weight", "epsilon"}, "mlc")
    return tuple(float(norm.epsilon) for norm in norms)
