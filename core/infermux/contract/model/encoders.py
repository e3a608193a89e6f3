"""What the family of an encoder is written with, besides the layers that it shares with language models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.graph import Attend, Operation, Rope, Tensor, Value
from infermux.contract.model.network import Network

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@attrs.frozen(kw_only=True)
class EmbedPositions(Operation):
    name = "position_embedding"
    table: Tensor
    #: The row of a text's first token.
    first: int


@attrs.frozen(kw_only=True)
class EmbedTypes(Operation):
    name = "type_embedding"
    table: Tensor


@attrs.frozen(kw_only=True)
class SelfAttend(Attend):
    name = "self_attention"
    is_causal: bool = False
    #: `[buckets, heads]`, and the bucket of each distance from `-reach` to `reach`.
    bias_table: Tensor | None = None
    buckets: tuple[int, ...] = ()


@attrs.frozen
class Pool(Operation):
    """One row for each text. It and all that follows are computed by the core."""

    name = "pool"
    mode: Pooling


@attrs.frozen(kw_only=True)
class EncoderModel:
    """What a family makes of a config."""

    #: The last layer's row for each token.
    states: Value
    #: The most tokens in a text.
    max_positions: int
    #: What a checkpoint for sequence classification with one label makes of `states`.
    score: Value | None = None
    #: Other prefixes that checkpoints have for a prefix of the tensors' names. They are tried first.
    stored_as: Mapping[str, Sequence[str]] = attrs.Factory(dict)


@attrs.frozen
class EncoderNetwork(Network):
    """A `Network` with the layers that only encoders have."""

    def position_embedding(self, name: str, rows: int, width: int, *, first: int = 0) -> Value:
        """A text's first token takes the row `first`."""
        return Value(
            EmbedPositions(table=self._tensor(f"{name}.weight", rows, width), first=first), (), width
        )

    def type_embedding(self, name: str, types: int, width: int) -> Value:
        """By the part of a pair that each token is in."""
        return Value(EmbedTypes(table=self._tensor(f"{name}.weight", types, width)), (), width)

    def self_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        *,
        head_size: int,
        rope: Rope | None = None,
        window: int | None = None,
        bias_table: Tensor | None = None,
        buckets: Sequence[int] = (),
    ) -> Value:
        """Attention in both directions. With a `window`, a token sees those fewer than that many away.

        `bias_table` is `[buckets, heads]`. The row that is added to a score is in the middle of `buckets` for
        a token itself, further right for keys that follow it, and at either end for all that are far away.
        """
        causal = self.attention(queries, keys, values, head_size=head_size, rope=rope, window=window)
        fields = attrs.asdict(causal.operation, recurse=False)
        attend = SelfAttend(**fields, bias_table=bias_table, buckets=tuple(buckets))
        return attrs.evolve(causal, operation=attend)

    def pool(self, x: Value, mode: Pooling) -> Value:
        """One row for each text. Only `linear`, `apply` and `layer_norm` may follow."""
        return Value(Pool(mode), (x,), x.width)


@attrs.frozen(kw_only=True)
class EncoderFamily:
    """A kind of encoder. `infermux_families` gives these as well as `Family` records."""

    #: The values of `model_type` in `config.json` that it describes.
    model_types: tuple[str, ...] = attrs.field(validator=attrs.validators.instance_of(tuple))
    #: Describes the model. It refuses a config by raising `ModelError`.
    build: Callable[[ModelConfig, EncoderNetwork], EncoderModel]
