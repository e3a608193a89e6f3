"""A model's shape without its weights: all that the compiler needs. Models of one shape share a library."""

import hashlib
from typing import Literal

import attrs

Format = Literal["float32", "float16", "int8", "int4"]
#: How matrices are packed: in blocks of columns for our CPU kernels, or in rows for TVM's GPU rules.
Layout = Literal["cpu", "gpu"]

#: Outputs in one block of a CPU matrix.
BLOCK = 16
#: Inputs that share an int4 scale. Every matrix's inputs are padded to a multiple of it.
GROUP = 32
#: Tokens in a page of the KV cache, which TVM's GPU kernels fix.
PAGE = 16
#: The most tokens, and the most sequences or chosen logit rows, in one call of our libraries.
MAX_TOKENS, MAX_ROWS = 1024, 64


@attrs.frozen(kw_only=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen(kw_only=True)
class Packing:
    """The size and type of a matrix."""

    outputs: int
    inputs: int
    format: Format

    @property
    def blocks(self) -> int:
        return -(-self.outputs // BLOCK)

    @property
    def groups(self) -> int:
        return -(-self.inputs // GROUP)

    @property
    def padded_inputs(self) -> int:
        return self.groups * GROUP

    def parts(self, layout: Layout) -> list[Parameter]:
        """The tensors that hold it: values, then any scales, then any zero points."""
        rows, blocks, inputs, groups = self.outputs, self.blocks, self.padded_inputs, self.groups
        parts: list[tuple[tuple[int, ...], str]]
        match layout, self.format:
            case "cpu", "int8":  # Each output's values lie in pairs, as `pmaddwd` takes them.
                parts = [((blocks, inputs // 2, BLOCK, 2), "int8"), ((blocks, 1, BLOCK), "float32")]
            case "cpu", "int4":  # The high halves of the bytes hold the next pair.
                by_group = (blocks, groups, BLOCK)
                parts = [
                    ((blocks, inputs // 4, BLOCK, 2), "uint8"),
                    (by_group, "float32"),
                    (by_group, "uint8"),
                ]
            case "cpu", _:
                parts = [((blocks, inputs, BLOCK), self.format)]
            case "gpu", "int8":  # In words, since not every GPU can address bytes.
                parts = [((rows, inputs // 4), "uint32"), ((rows, 1), "float32")]
            case "gpu", "int4":
                parts = [((rows, inputs // 8), "uint32"), *[((rows, groups), "float32")] * 2]
            case _:
                parts = [((rows, self.inputs), self.format)]
        names = ("values", "scales", "zeros")
        return [Parameter(name=n, shape=s, dtype=d) for n, (s, d) in zip(names, parts, strict=False)]


@attrs.frozen(kw_only=True)
class Node:
    """One operation, on the results of earlier ones."""

    operation: Literal["embedding", "linear", "bias", "norm", "attention", "silu", "add", "wanted_rows"]
    #: Values in each row of the result.
    width: int
    inputs: tuple[int, ...] = ()
    #: What its parameters' names start with.
    weights: str | None = None
    packing: Packing | None = None
    epsilon: float = 0.0
    layer: int = 0
    scale: float = 1.0

    def parameters(self, layout: Layout) -> list[Parameter]:
        if self.packing:
            return [attrs.evolve(p, name=f"{self.weights}.{p.name}") for p in self.packing.parts(layout)]
        return [Parameter(name=self.weights, shape=(self.width,), dtype="float32")] if self.weights else []


@attrs.frozen(kw_only=True)
class Heads:
    """What every layer's attention shares, because they share one KV cache."""

    queries: int
    keys: int
    size: int
    rope_frequencies: tuple[float, ...]


@attrs.frozen(kw_only=True)
class Program:
    """The first node is the embedding, and the last gives the logits."""

    layout: Layout
    heads: Heads
    nodes: tuple[Node, ...]

    @property
    def layers(self) -> int:
        return sum(node.operation == "attention" for node in self.nodes)

    @property
    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(part for node in self.nodes for part in node.parameters(self.layout)))

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()
