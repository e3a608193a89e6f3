"""An encoder's graph and its weights, as calls of a backend's operations."""

from collections.abc import Mapping
from typing import TypeVar, cast

import attrs

from infermux.contract.all_operations import AllOperations
from infermux.contract.encoder import EncoderOperations, SelfAttention
from infermux.contract.model.encoders import EmbedPositions, EmbedTypes, SelfAttend
from infermux.contract.model.graph import Embed, Value
from infermux.models.graph.replay import GraphArchitecture

T = TypeVar("T")


@attrs.frozen
class GraphEncoderArchitecture(GraphArchitecture):
    @property
    def width(self) -> int:
        return self._logits.width

    @property
    def vocab_size(self) -> int:
        return vocab_size_of(self._logits)

    def spread(self) -> None:
        """No head is there to undo it."""

    def _build(self, value: Value, inputs: list[T], to: AllOperations[T], layers: Mapping[Value, int]) -> T:
        encoder, weights = cast(EncoderOperations[T], to), self._weights
        match value.operation:
            case EmbedPositions(table=table, first=first):
                return encoder.position_embedding(weights.array(table, 0, 0)[first:])
            case EmbedTypes(table=table):
                return encoder.type_embedding(weights.array(table, 0, 0))
            case SelfAttend(bias_table=table) as attend:
                attention = SelfAttention(
                    **attrs.asdict(self._attention(attend, layers[value]), recurse=False),
                    is_causal=attend.is_causal,
                    distance_bias=weights.array(table, 0, 0)[list(attend.buckets)].T if table else None,
                )
                return encoder.self_attention(inputs[0], attention)
        return super()._build(value, inputs, to, layers)


def vocab_size_of(states: Value) -> int:
    return next(x.operation.table.shape[0] for x in states.history() if isinstance(x.operation, Embed))
