"""A model's shape without its weights: all that the compiler needs. Models of one shape share a library."""

import hashlib
from collections.abc import Sequence
from typing import Literal

import attrs

from infermux_mlc.format.panels import Kind, Panels

Format = Literal["float32", "float16", "int8", "int4"]
#: How matrices are packed: for our CPU kernels, or in rows for TVM's GPU rules.
Layout = Literal["cpu", "gpu"]
Operation = Literal[
    "embedding",
    "linear",
    "bias",
    "norm",
    "angles",  # The cosines and then the sines of each row's position, which layers share.
    "rotate",
    "attention",
    "silu",
    "gelu_tanh",
    "add",
    "wanted_rows",
    "apply",
    "multiply",
    "scale",
    "scale_by_position",
    "columns",
    "concatenate",
    "layer_norm",
    # The rest run only on the CPU.
    "weigh",
    "multiply_groups",
    "shared_attention",
    "convolution",
    "delta_rule",
    "selective_scan",
    "choose_experts",  # The three after it take its result as their second input.
    "expert_linear",
    "expert_bias",
    "mix_experts",
    "clamped_gate",
    # Only encoders have these.
    "position_embedding",
    "type_embedding",
    "self_attention",
    "causal_self_attention",
]

#: Outputs in one block of a CPU matrix that is not in panels.
BLOCK = 16
#: Inputs that share an int4 scale. Every matrix's inputs are padded to a multiple of it.
GROUP = 32
#: Tokens in a page of TVM's KV cache, which its GPU kernels fix.
PAGE = 16
#: The most tokens, and the most sequences or chosen logit rows, in one call of our libraries.
MAX_TOKENS, MAX_ROWS = 1024, 64
#: The zero point of int8 weights.
INT8_ZERO = 128
#: Ends the name of a tensor that takes the place of its namesake in a long context.
LONG = ".long"


@attrs.frozen(kw_only=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str
    from_adapter: bool = False


@attrs.frozen(kw_only=True)
class Packing:
    """The size and type of a matrix."""

    outputs: int
    inputs: int
    format: Format
    #: Set where it is stored in panels, as `NAME.panels`, with any factors for its inputs as `NAME.factors`.
    #: Otherwise `parts` describes it.
    kind: Kind | None = attrs.field(default=None, repr=False)

    @property
    def panels(self) -> Panels:
        """How the CPU's kernels get it, however it is stored."""
        rounded: dict[Format, Kind] = {"int8": "rows8", "int4": "offset4", "float16": "float16"}
        return Panels.of(self.kind or rounded.get(self.format, "float32"), self.inputs)

    @property
    def blocks(self) -> int:
        return -(-self.outputs // BLOCK)

    @property
    def groups(self) -> int:
        return -(-self.inputs // GROUP)

    @property
    def padded_inputs(self) -> int:
        return self.groups * GROUP

    @property
    def bits(self) -> int | None:
        """Of a quantised value."""
        return {"int8": 8, "int4": 4}.get(self.format)

    def parts(self, layout: Layout) -> list[Parameter]:
        """The tensors that hold it: values, then any scales, then any zero points.

        Quantised values are unsigned, and fill 32-bit words from the low end. int8's zero point is 128.
        """
        on_cpu = layout == "cpu"
        columns: dict[str, tuple[int, str]]
        if self.bits is None:
            columns = {"values": (self.padded_inputs if on_cpu else self.inputs, self.format)}
        else:
            columns = {"values": (self.padded_inputs * self.bits // 32, "uint32"), "scales": (1, "float32")}
        if self.format == "int4":  # Not every GPU can address narrow types.
            columns["scales"] = (self.groups, "float16" if on_cpu else "float32")
            columns["zeros"] = (self.groups, "uint8" if on_cpu else "float32")
        return [
            Parameter(name=name, shape=(self.blocks, n, BLOCK) if on_cpu else (self.outputs, n), dtype=dtype)
            for name, (n, dtype) in columns.items()
        ]


@attrs.frozen(kw_only=True)
class Heads:
    queries: int
    keys: int
    size: int

    @property
    def count(self) -> int:
        """Of queries, keys and values together."""
        return self.queries + 2 * self.keys


@attrs.frozen(kw_only=True)
class Node:
    """One operation, on the results of earlier ones."""

    operation: Operation
    #: Values in each row of the result.
    width: int
    inputs: tuple[int, ...] = ()
    #: What its parameters' names start with.
    weights: str | None = None
    #: Its weights are a matrix, or else a vector of this length.
    packing: Packing | None = None
    vector_length: int = 0
    #: The matrix is not in the folder: each session's adapter brings it.
    from_adapter: bool = False
    #: One for a norm. For a rotation, those of the queries' and the keys' norms, if it has them.
    epsilons: tuple[float, ...] = ()
    #: Multiplies the queries of `rotate`, the cosines and sines of `angles`, or the input of `scale`.
    #: In `scale_by_position` it is the growth, and in `clamped_gate` the slope.
    scale: float = 1.0
    rotary_size: int = 0
    layer: int = 0
    window: int | None = None
    # The rest are left out of `repr`: see `Program.digest`.
    function: str | None = attrs.field(default=None, repr=False)
    period: int = attrs.field(default=0, repr=False)
    #: The first of `columns`.
    start: int = attrs.field(default=0, repr=False)
    #: Where they differ from `width`.
    input_widths: tuple[int, ...] = attrs.field(default=(), repr=False)
    #: Where they differ from the program's.
    heads: Heads | None = attrs.field(default=None, repr=False)
    #: What else its kernel is compiled for, in the kernel's order.
    sizes: tuple[int, ...] = attrs.field(default=(), repr=False)
    limit: float = attrs.field(default=0.0, repr=False)

    def parameters(self, layout: Layout) -> list[Parameter]:
        if self.packing:
            return [
                attrs.evolve(part, name=f"{self.weights}.{part.name}", from_adapter=self.from_adapter)
                for part in self.packing.parts(layout)
            ]
        if self.weights:
            return [Parameter(name=self.weights, shape=(self.vector_length,), dtype="float32")]
        return []


@attrs.frozen(kw_only=True)
class Program:
    """The first node is the embedding, and the last gives the logits."""

    layout: Layout
    #: Those of the first layer that attends.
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
        """Libraries that people ship record it, so a field added since counts only where it is set."""
        added = [
            attrs.asdict(node, filter=lambda field, value: not field.repr and value != field.default)
            for node in self.nodes
        ]
        return hashlib.sha256((repr(self) + (repr(added) if any(added) else "")).encode()).hexdigest()


def last_reads(nodes: Sequence[Node]) -> list[list[int]]:
    """For each node, its inputs that no later one reads."""
    last_readers = {source: number for number, node in enumerate(nodes) for source in node.inputs}
    return [[x for x in dict.fromkeys(node.inputs) if last_readers[x] == n] for n, node in enumerate(nodes)]
