"""An encoder in NumPy, one text at a time."""

from typing import cast

import attrs
import numpy as np
import threadpoolctl

from infermux.plugin import (
    SELF_ATTENTION_FIELDS,
    Encoder,
    Floats,
    LoadRequest,
    SelfAttention,
    TextBatch,
    UnsupportedFeatureError,
    read_encoder,
    require_handled,
)
from infermux_reference.context import Context
from infermux_reference.functions import normalize
from infermux_reference.operations import NumpyOperations


@attrs.frozen(kw_only=True)
class _Text:
    """All that an encoder's operations read of a `Context`, and the types."""

    tokens: list[int]
    types: list[int]


class _EncoderOperations(NumpyOperations):
    def position_embedding(self, table: Floats) -> int:
        return self._record(lambda text: table[: len(text.tokens)])

    def type_embedding(self, table: Floats) -> int:
        return self._record(lambda text: table[text.types])

    def self_attention(self, qkv: int, attention: SelfAttention) -> int:
        require_handled(attention, SELF_ATTENTION_FIELDS, "reference")
        return self._record(lambda _, qkv: _attend(qkv, attention), qkv)


class ReferenceEncoder(Encoder):
    weights = "float32"

    def __init__(self, request: LoadRequest) -> None:
        if (weights := request.settings.weights) not in ("auto", "float32"):
            raise UnsupportedFeatureError(f"The reference backend has only float32 weights, not {weights}.")
        self._program = _EncoderOperations()
        read_encoder(request).build(self._program)
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._threads = request.threads

    def encode(self, batch: TextBatch) -> Floats:
        tokens, types = (np.split(values, batch.starts[1:]) for values in (batch.tokens, batch.types))
        with self._blas.limit(limits=self._threads):
            return np.concatenate(
                [self._run(a.tolist(), b.tolist()) for a, b in zip(tokens, types, strict=True)]
            )

    def close(self) -> None:
        del self._program

    def _run(self, tokens: list[int], types: list[int]) -> Floats:
        return self._program.run(cast(Context, _Text(tokens=tokens, types=types)))


def _attend(qkv: Floats, attention: SelfAttention) -> Floats:
    count, group = len(qkv), attention.heads // attention.kv_heads
    heads = qkv.reshape(count, -1, attention.head_size).swapaxes(0, 1)  # [heads, tokens, size]
    queries, keys, values = np.split(heads, [attention.heads, attention.heads + attention.kv_heads])
    positions = np.arange(count, dtype=np.int32)
    queries, keys = normalize(queries, attention.query_norm), normalize(keys, attention.key_norm)
    if attention.rotates:
        queries, keys = _rotate(queries, attention), _rotate(keys, attention)
    distances = positions - positions[:, None]  # [queries, keys]
    is_hidden = (abs(distances) >= (attention.window or count)) | (attention.is_causal & (distances > 0))
    mixed = []
    for head, query in enumerate(queries):
        scores = query @ keys[head // group].T * attention.scale
        if attention.distance_bias is not None:
            reach = attention.distance_bias.shape[1] // 2
            scores += attention.distance_bias[head, reach + distances.clip(-reach, reach)]
        scores[is_hidden] = -np.inf
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        mixed.append(shares @ values[head // group] / shares.sum(axis=1, keepdims=True))
    return np.concatenate(mixed, axis=1)


def _rotate(x: Floats, attention: SelfAttention) -> Floats:
    """The halves of each head are the two parts of complex numbers."""
    half = len(attention.rope_frequencies)
    turns = np.exp(1j * np.outer(np.arange(x.shape[1], dtype=np.float32), attention.rope_frequencies))
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns * (attention.rope_scale or 1)
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)
