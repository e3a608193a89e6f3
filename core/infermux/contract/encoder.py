"""What a backend supplies to embed and rerank: a network from whole texts to one vector for each token."""

from abc import ABC, abstractmethod
from typing import Protocol, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.contract.operations import Architecture, Attention, MoreOperations
from infermux.contract.protocols import Floats

T = TypeVar("T")
Integers = NDArray[np.int32]

#: All the methods of `EncoderOperations` that an encoder calls.
ENCODER_OPERATIONS = frozenset(
    {"embedding", "position_embedding", "type_embedding", "linear", "self_attention"}
    | {"norm", "grouped_norm", "layer_norm", "activation", "apply"}
    | {"add", "multiply", "scale", "columns", "concatenate"}
)
#: The fields of `SelfAttention` that the built-in families set, for `require_handled`.
SELF_ATTENTION_FIELDS = frozenset(
    {"layer", "heads", "kv_heads", "head_size", "scale", "window", "is_causal", "distance_bias"}
    | {"rope_frequencies", "rotary_size", "rope_scale", "query_norm", "key_norm"}
)


@attrs.frozen(kw_only=True, eq=False)
class TextBatch:
    """The tokens of several texts, end to end. No text is empty."""

    tokens: Integers
    #: For each token, the part of a pair that it is in.
    types: Integers
    #: For each text, its tokens.
    lengths: Integers

    @property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    @property
    def positions(self) -> Integers:
        """For each token, its place in its text."""
        return np.arange(len(self.tokens), dtype=np.int32) - np.repeat(self.starts, self.lengths)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """`[texts, longest]`: where `padded` has tokens. Indexing with it takes the padding out again."""
        return np.greater.outer(self.lengths, np.arange(self.lengths.max()))

    def tiles(self, size: int) -> Integers:
        """Each text in runs of up to `size` tokens. A row has a run's start and end, and then its text's."""
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        rows = [
            (start, min(start + size, first + length), first, first + length)
            for first, length in spans
            for start in range(first, first + length, size)
        ]
        return np.array(rows, np.int32)

    def padded(self, values: Integers, filler: int = 0) -> NDArray[np.int64]:
        """One of `values` for each token, as `[texts, longest]`."""
        mask = self.mask
        result = np.full(mask.shape, filler, np.int64)
        result[mask] = values
        return result


class Encoder(ABC):
    """A model that keeps nothing between calls. One thread makes every call."""

    #: The type of its matrices, spelt as the `weights` setting is.
    weights: str
    #: Whether it pads a batch to its longest text. It then gets texts of similar lengths together.
    pads: bool = False
    #: The size of batch that it runs best, with any padding. A longer text comes alone.
    batch_tokens: int = 1024

    @abstractmethod
    def encode(self, batch: TextBatch) -> Floats:
        """The last layer's row for each token, as `[tokens, width]`. The next call may overwrite it."""

    @abstractmethod
    def close(self) -> None: ...


@attrs.frozen(kw_only=True)
class SelfAttention(Attention):
    """Attention among the tokens of each text, with no cache.

    With a `window`, a token sees only those that are fewer than that many positions away.
    """

    #: A token sees none that follow it.
    is_causal: bool
    #: `[heads, 2 * reach + 1]`, added to the scaled scores. The column is `reach` plus the key's position
    #: less the query's, and keys that are further away take the outermost columns.
    distance_bias: Floats | None = None

    @property
    def rotates(self) -> bool:
        return bool(self.rope_frequencies.any()) or self.rope_scale is not None

    def bias_by_distance(self, hidden: float) -> Floats:
        """`distance_bias` with `hidden` for the keys that a query does not see. All heads may share a row."""
        bias = np.zeros((1, 1), np.float32) if self.distance_bias is None else self.distance_bias
        reach = max(bias.shape[1] // 2, self.window or 1)
        distances, margin = np.arange(-reach, reach + 1), reach - bias.shape[1] // 2
        is_hidden = (abs(distances) >= (self.window or np.inf)) | (self.is_causal & (distances > 0))
        return np.where(is_hidden, np.float32(hidden), np.pad(bias, [(0, 0), (margin, margin)], "edge"))


class EncoderOperations(MoreOperations[T], Protocol[T]):
    """What a backend implements to run embedders and rerankers. They have no cache."""

    def position_embedding(self, table: Floats) -> T:
        """The rows of `table` for the tokens' positions."""

    def type_embedding(self, table: Floats) -> T:
        """The rows of `table` for the tokens' types."""

    def self_attention(self, qkv: T, attention: SelfAttention) -> T:
        """Each row of `qkv` holds all the query heads, then the key heads, then the value heads."""


class EncoderArchitecture(Architecture, Protocol):
    """Its `build` takes `EncoderOperations`, and ends with the last layer's rows."""

    @property
    def width(self) -> int: ...
