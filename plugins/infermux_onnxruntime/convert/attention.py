"""Attention as `GroupQueryAttention`, with whatever that operator lacks spelt out before it."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from infermux.plugin import Attention, Floats, Norm
from infermux_onnxruntime.convert.matrices import Recipe
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter
from infermux_onnxruntime.decode.feeds import RING_INPUTS
from infermux_onnxruntime.decode.interface import LEAST_WINDOWS

# The operator takes heads whose size is a multiple of the first, and rotates multiples of the second.
_HEAD_MULTIPLE, _ROTARY_MULTIPLE = 8, 16


@attrs.define
class AttentionWriter:
    _graph: GraphWriter
    _recipe: Recipe
    _max_positions: int
    _norm: Callable[[ir.Value, Norm], ir.Value]
    _tables: dict[tuple[object, ...], list[ir.Value]] = attrs.Factory(dict)
    #: Each layer's keys and values, those of this step included.
    _presents: dict[int, Sequence[ir.Value]] = attrs.Factory(dict)

    def write(self, qkv: ir.Value, attention: Attention, sinks: Floats | None = None) -> ir.Value:
        graph, size, padded = self._graph, attention.head_size, _padded_size(attention)
        parts: Sequence[ir.Value | None]
        if _rotates_before(attention) or attention.query_norm or padded != size:
            parts = [
                self._operand(x, attention) for x in self._split(qkv, attention, _rotates_before(attention))
            ]
        else:
            parts = [self._as_cached(qkv), None, None]
        shape: list[int | str] = ["batch", attention.kv_heads, "capacity", padded]
        if self._slides(attention):
            shape[2] = "ring_capacity"
        names = [f"{attention.layer}.key", f"{attention.layer}.value"]
        pasts = [graph.input(f"past_key_values.{name}", shape, self._cache_type) for name in names]
        mixed, *presents = self._attend_over(pasts, parts, attention, sinks, outputs=3)
        for present, name in zip(presents, names, strict=True):
            graph.output(
                present, f"present.{name}", [*shape[:2], f"new_{shape[2]}", padded], self._cache_type
            )
        self._presents[attention.layer] = presents
        return mixed

    def write_shared(self, queries: ir.Value, attention: Attention) -> ir.Value:
        """The operator appends nothing where it is given keys and values of no tokens."""
        graph = self._graph
        queries = self._prepare(
            queries, attention, attention.heads, attention.query_norm, _rotates_before(attention)
        )
        queries = self._operand(queries, attention)
        ends = graph.integers([0, attention.kv_heads * _padded_size(attention)])
        nothing = graph.op("Slice", queries, graph.integers([0, 0]), ends, graph.integers([1, 2]))
        parts = [queries, nothing, nothing]
        return self._attend_over(self._presents[attention.layer], parts, attention, None, outputs=1)[0]

    @property
    def _cache_type(self) -> np.dtype[Any]:
        return np.dtype(self._recipe.cache_type or self._recipe.float_type)

    def _slides(self, attention: Attention) -> bool:
        """Whether the decoder may drop the layer's old keys. It then counts positions from the first kept."""
        window = attention.window
        return not self._recipe.on_gpu and bool(window and window * LEAST_WINDOWS <= self._max_positions)

    def _attend_over(
        self,
        pasts: Sequence[ir.Value],
        parts: Sequence[ir.Value | None],
        attention: Attention,
        sinks: Floats | None,
        outputs: int,
    ) -> list[ir.Value]:
        graph, size, padded = self._graph, attention.head_size, _padded_size(attention)
        slides, rotates = self._slides(attention), _rotates(attention) and not _rotates_before(attention)
        last, longest = RING_INPUTS if slides else ("last_positions", "longest_length")
        optional = [
            *(map(self._as_cached, self._rope_tables(attention)) if rotates else (None, None)),
            graph.input("position_ids", ["batch", "tokens"], np.int64) if rotates and slides else None,
            None,
            None if sinks is None else graph.constant(sinks.astype(self._cache_type)),
        ]
        mixed, *presents = graph.ops(
            "GroupQueryAttention",
            *parts,
            *pasts,
            graph.input(last, ["batch"], np.int32),
            graph.input(longest, [], np.int32),
            *optional,
            outputs=outputs,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
            do_rotary=int(rotates),
            local_window_size=attention.window or -1,
        )
        if self._recipe.cache_type:
            mixed = graph.cast(mixed, self._recipe.float_type)
        return [self._resize_heads(mixed, padded, size), *presents]

    def _operand(self, x: ir.Value, attention: Attention) -> ir.Value:
        return self._as_cached(self._resize_heads(x, attention.head_size, _padded_size(attention)))

    def _as_cached(self, x: ir.Value) -> ir.Value:
        """The operator takes everything in the cache's type."""
        return self._graph.cast(x, self._cache_type) if self._recipe.cache_type else x

    def _split(self, qkv: ir.Value, attention: Attention, rotate: bool) -> list[ir.Value]:
        """Queries, keys and values."""
        heads = (attention.heads, attention.kv_heads, attention.kv_heads)
        queries, keys, values = self._graph.split(qkv, [count * attention.head_size for count in heads])
        return [
            self._prepare(queries, attention, attention.heads, attention.query_norm, rotate),
            self._prepare(keys, attention, attention.kv_heads, attention.key_norm, rotate),
            values,
        ]

    def _prepare(
        self, x: ir.Value, attention: Attention, heads: int, norm: Norm | None, rotate: bool
    ) -> ir.Value:
        graph, size = self._graph, attention.head_size
        if norm:
            x = graph.reshape(self._norm(graph.reshape(x, 0, -1, size), norm), 0, -1, heads * size)
        return self._rotate(x, attention, heads) if rotate else x

    def _rotate(self, x: ir.Value, attention: Attention, heads: int) -> ir.Value:
        graph = self._graph
        rows = graph.input("position_ids", ["batch", "tokens"], np.int64)
        if attention.long_rope_frequencies is not None:
            is_long = graph.input("long_context", ["batch", 1], np.int64)
            rows = graph.op("Add", rows, graph.op("Mul", is_long, graph.integers(self._max_positions)))
        return graph.op(
            "RotaryEmbedding",
            x,
            rows,
            *self._rope_tables(attention),
            domain=MICROSOFT,
            num_heads=heads,
            rotary_embedding_dim=attention.rotary_size or attention.head_size,
        )

    def _rope_tables(self, attention: Attention) -> list[ir.Value]:
        """Cosines and sines by position. Those of a long context follow all the others."""
        both = (attention.rope_frequencies, attention.long_rope_frequencies)
        waves: list[Floats] = [frequencies for frequencies in both if frequencies is not None]
        scale = np.float32(attention.rope_scale or 1)
        if (key := (scale, *(frequencies.tobytes() for frequencies in waves))) not in self._tables:
            positions = np.arange(self._max_positions, dtype=np.float32)[:, None]
            angles = np.concatenate([positions * frequencies for frequencies in waves])
            self._tables[key] = [
                self._graph.constant(self._recipe.floats(wave(angles) * scale)) for wave in (np.cos, np.sin)
            ]
        return self._tables[key]

    def _resize_heads(self, x: ir.Value, size: int, new_size: int) -> ir.Value:
        """Pad each head with zeros, which change no score, or cut them off again."""
        if size == new_size:
            return x
        graph = self._graph
        resized = graph.op(
            "Pad", graph.reshape(x, 0, 0, -1, size), graph.integers([0] * 7 + [new_size - size])
        )
        return graph.reshape(resized, 0, 0, -1)


def _padded_size(attention: Attention) -> int:
    return attention.head_size + -attention.head_size % _HEAD_MULTIPLE


def _rotates(attention: Attention) -> bool:
    switches = attention.long_rope_frequencies is not None
    return switches or bool(attention.rope_frequencies.any()) or attention.rope_scale is not None


def _rotates_before(attention: Attention) -> bool:
    """Whether the rotation is one that the operator cannot do itself."""
    sizes = (attention.head_size, attention.rotary_size or attention.head_size)
    fits = attention.long_rope_frequencies is None and not any(size % _ROTARY_MULTIPLE for size in sizes)
    return _rotates(attention) and not fits
