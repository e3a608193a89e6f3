"""The core's operations, recorded as a `Program` while their weights are written out."""

from collections.abc import Sequence

import attrs
import numpy as np

from infermux.plugin import (
    Activation,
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
from infermux_mlc.convert.matrices import Matrices, Write
from infermux_mlc.format.program import LONG, Heads, Layout, Node, Packing, Program

_ATTENTION_FIELDS = {"layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm"}
_ATTENTION_FIELDS |= {"rope_frequencies", "long_rope_frequencies", "rotary_size", "rope_scale"}


class Recorder:
    """The operations of every device. A value is the index of the node that gives it."""

    def __init__(self, matrices: Matrices, write: Write) -> None:
        self.nodes: list[Node] = []
        self._heads: Heads | None = None
        self._matrices, self._write = matrices, write
        self._known_angles: dict[object, int] = {}

    def program(self, layout: Layout) -> Program:
        heads = self._heads or Heads(queries=0, keys=0, size=0)
        return Program(layout=layout, heads=heads, nodes=tuple(self.nodes))

    def embedding(self, table: Matrix) -> int:
        packing = self._matrices.add(attrs.evolve(table, sensitive=True))
        return self._add(
            Node(operation="embedding", width=packing.inputs, weights=table.name, packing=packing)
        )

    def replace_rows(self, x: int) -> int:
        """The decoder does it, after the first node."""
        if x != 0:
            raise UnsupportedFeatureError(
                "This model takes an image's rows after its first operations, which the mlc backend does "
                "not handle. Choose another backend."
            )
        return x

    def linear(self, x: int, linear: Linear) -> int:
        require_handled(linear, {"weight", "bias", "lora_rank"}, "mlc")
        name, packing = linear.weight.name, self._matrices.add(linear.weight)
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
        return self._add(self._attention(qkv, attention))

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

    def _attention(self, qkv: int, attention: Attention, *, has_keys: bool = True) -> Node:
        require_handled(attention, _ATTENTION_FIELDS, "mlc")
        return Node(
            operation="attention" if has_keys else "shared_attention",
            width=attention.heads * attention.head_size,
            heads=self._own_heads(attention),
            inputs=(self._rotate(qkv, attention, has_keys=has_keys),),
            layer=attention.layer,
            window=attention.window,
        )

    def _own_heads(self, attention: Attention, *, has_keys: bool = True) -> Heads | None:
        """`None` for the program's."""
        heads = Heads(queries=attention.heads, keys=attention.kv_heads * has_keys, size=attention.head_size)
        self._heads = self._heads or heads
        return None if heads == self._heads else heads

    def _adapter_matrix(self, x: int, name: str, outputs: int) -> int:
        packing = Packing(outputs=outputs, inputs=self.nodes[x].width, format="float32")
        node = Node(operation="linear", width=outputs, inputs=(x,), weights=name, packing=packing)
        return self._add(attrs.evolve(node, from_adapter=True))

    def _rotate(self, qkv: int, attention: Attention, *, has_keys: bool = True) -> int:
        norms = [norm for norm in (attention.query_norm, attention.key_norm) if norm]
        angles = self._angles(attention)
        node = Node(
            operation="rotate",
            width=self.nodes[qkv].width,
            inputs=(qkv, angles),
            rotary_size=self.nodes[angles].width,
            epsilons=_epsilons(norms),
            scale=float(attention.scale),
            heads=self._own_heads(attention, has_keys=has_keys),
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
