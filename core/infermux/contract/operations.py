"""The operations that architectures are written in. A plugin supplies them in its runtime's terms."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, Protocol, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import UnsupportedFeatureError
from infermux.contract.protocols import Floats

T = TypeVar("T")

GateFunction = Literal["silu", "gelu_tanh"]
Function = Literal[GateFunction, "gelu", "relu", "sigmoid", "tanh"]

#: The methods of `Operations`. They are enough for Llama's relatives.
BASIC_OPERATIONS = frozenset(
    {"embedding", "replace_rows", "linear", "norm", "attention", "activation", "add", "wanted_rows"}
)
#: With those of `MoreOperations` that most other dense transformers need.
DENSE_OPERATIONS = BASIC_OPERATIONS | {
    "apply",
    "columns",
    "concatenate",
    "grouped_norm",
    "layer_norm",
    "multiply",
    "scale",
    "scale_by_position",
}


@attrs.frozen(kw_only=True)
class BlockFormat:
    """How a file has quantised a matrix. GGUF's Q8_0 is 8 bits in groups of 32, and its Q4_K has offsets."""

    #: Codes lie from `-2 ** (bits - 1)` to `2 ** (bits - 1) - 1`.
    bits: int
    #: This many neighbours in a row share a scale. It divides the row's length.
    group_size: int
    has_offsets: bool = False


@attrs.frozen(kw_only=True)
class Blocks:
    """A matrix as its file has it. A weight is its code times its group's scale, plus the group's offset."""

    #: `[rows, groups, group size]`
    codes: NDArray[np.int8]
    #: `[rows, groups]`. A scale may be negative or zero.
    scales: Floats
    #: `[rows, groups]`, where the format has them.
    offsets: Floats | None = None


@attrs.frozen(kw_only=True)
class StoredBlocks:
    """The way to a matrix's `Blocks`. A backend with a kernel for the format need not round it again."""

    format: BlockFormat
    load: Callable[[], Blocks]


@attrs.frozen(kw_only=True)
class Matrix:
    """Weights `[outputs, inputs]`, read only when asked for. Tied weights share a name."""

    name: str
    shape: tuple[int, int]
    load: Callable[[], Floats]
    #: Errors here cost the most accuracy, so int4 keeps this matrix at 8 bits.
    sensitive: bool = False
    #: Set where the file is quantised and `weights` is `auto`. They hold the same values as `load` gives.
    blocks: StoredBlocks | None = None
    #: Some of its rows alone. An embedding table has this, since it may be the larger part of a model.
    load_rows: Callable[[slice], Floats] | None = None
    #: The rows that it multiplies on a sample text, `[tokens, inputs]`, which show whose errors matter most.
    #: They are computed when asked for, a layer at a time, so ask while the matrix is being built.
    sample_inputs: Callable[[], Floats] | None = None
    #: The same on the text's first few tokens: quick, and enough to show which inputs are large.
    brief_inputs: Callable[[], Floats] | None = None
    #: Set where it reads a spread stream: how large each input was likely to be, before it was spread.
    input_variances: Floats | None = None


@attrs.frozen(kw_only=True)
class Linear:
    """`x @ weight.T + bias`."""

    weight: Matrix
    bias: Floats | None = None
    #: Set where the engine takes adapters. Add `x @ down.T @ up.T` from the cache's `Adapter`, which holds
    #: the two under `weight.name`, with exactly this rank.
    lora_rank: int | None = None


@attrs.frozen(kw_only=True)
class Norm:
    """Root-mean-square normalisation of the last axis, times `weight`."""

    weight: Floats
    epsilon: float


@attrs.frozen(kw_only=True)
class LayerNorm:
    """Each row less its mean and over its standard deviation, times `weight`, plus `bias`."""

    weight: Floats
    bias: Floats
    epsilon: float


@attrs.frozen(kw_only=True)
class Attention:
    """Causal grouped-query attention over the KV cache, after rotating the halves of each head."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    #: Radians a position, `[rotary_size / 2]`. All zero in a layer without positions.
    rope_frequencies: Floats
    #: Only this many leading values of each head rotate, as two halves. Default: the whole head.
    rotary_size: int | None = None
    #: Multiplies the rotated values of queries and keys.
    rope_scale: float | None = None
    #: Replace `rope_frequencies` in a cache made for `long_context`.
    long_rope_frequencies: Floats | None = None
    #: A token sees this many: itself and those just before it. Default: all.
    window: int | None = None
    #: Applied to each head, before rotating. Both are set, or neither.
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@attrs.frozen(kw_only=True)
class Activation:
    """`function(gate) * up`, where the input holds `size` gate values and then `size` up values."""

    function: GateFunction
    size: int


class Operations(Protocol[T]):
    """`T` is the runtime's handle on a value with one row for each token of the step."""

    def embedding(self, table: Matrix) -> T:
        """The rows of `table` for the step's tokens."""

    def replace_rows(self, x: T) -> T:
        """With the step's `embeddings` in place of their rows. Only a model that sees images calls it."""

    def linear(self, x: T, linear: Linear) -> T: ...

    def norm(self, x: T, norm: Norm) -> T: ...

    def attention(self, qkv: T, attention: Attention) -> T:
        """Each row of `qkv` holds all the query heads, then the key heads, then the value heads."""

    def activation(self, x: T, activation: Activation) -> T: ...

    def add(self, a: T, b: T) -> T: ...

    def wanted_rows(self, x: T) -> T:
        """Only the rows whose logits the step wants."""


class MoreOperations(Operations[T], Protocol[T]):
    """What other models need. A backend has any of these, and names them in `Backend.operations`."""

    def apply(self, x: T, function: Function) -> T: ...

    def multiply(self, a: T, b: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def scale_by_position(self, x: T, growth: float, period: int) -> T:
        """Each row times `1 + growth * log(1 + position // period)`."""

    def columns(self, x: T, start: int, stop: int) -> T: ...

    def concatenate(self, parts: Sequence[T]) -> T:
        """The parts' rows, end to end."""

    def grouped_norm(self, x: T, norm: Norm, width: int) -> T:
        """`norm` on each run of `len(norm.weight)` values, in rows of `width`."""

    def layer_norm(self, x: T, norm: LayerNorm) -> T: ...

    def weigh(self, x: T, weights: Floats) -> T:
        """Each row times `weights`, which is as wide."""

    def multiply_groups(self, x: T, factors: T, size: int, width: int) -> T:
        """Each run of `size` values times its own factor, in rows of `width`."""

    def grouped_columns(self, x: T, start: int, stop: int, size: int, width: int) -> T:
        """`columns` of each run of `size` values in rows of `width`, end to end."""

    def sink_attention(self, qkv: T, attention: Attention, sinks: Floats) -> T:
        """`attention`, where each query head's softmax also counts its sink: a score without a value."""

    def shared_attention(self, queries: T, attention: Attention) -> T:
        """Over the keys and values of the earlier layer `attention.layer`, those of this step included.

        It has that layer's window and key heads. Only the queries are normalised and rotated.
        """


class Architecture(Protocol):
    """A checkpoint, described so that any backend can build it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def block_formats(self) -> Collection[BlockFormat]:
        """Those of the matrices that have `blocks`."""

    @property
    def operations(self) -> frozenset[str]:
        """The methods that `build` calls."""

    def build(self, operations: Operations[T]) -> T:
        """Apply `operations` from the embedding to the logits."""

    def spread(self) -> "Architecture | None":
        """The same function with few outliers among its activations, which suits rounding them to 8 bits.

        It ties no weights, and keeps no blocks. `None` with adapters, images, or norms after each block.
        """


def require_handled(record: attrs.AttrsInstance, handled: Collection[str], backend: str) -> None:
    """Refuse a record that sets a field outside `handled`, so that a newer model never runs wrongly."""
    for field in attrs.fields(type(record)):
        if field.name not in handled and getattr(record, field.name) is not field.default:
            raise UnsupportedFeatureError(
                f"This model needs {type(record).__name__}.{field.name}, which the {backend} backend "
                "does not handle. Choose another backend."
            )
