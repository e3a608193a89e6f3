"""Attention as `GroupQueryAttention`, with whatever that operator lacks spelt out before it."""

from collections.abc import Callable

import attrs
import numpy as np
import onnx_ir as ir

from infermux.plugin import Attention, Floats, Norm
from infermux_onnxruntime.convert.matrices import Recipe
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter

# The operator takes heads whose size is a multiple of the first, and rotates multiples of the second.
_HEAD_MULTIPLE, _ROTARY_MULTIPLE = 8, 16


@attrs.define
class AttentionWriter:
    _graph: GraphWriter
    _recipe: Recipe
    _max_positions: int
    _norm: Callable[[ir.Value, Norm], ir.Value]
    _tables: dict[tuple[object, ...], list[ir.Value]] = attrs.Factory(dict)

    def write(self, qkv: ir.Value, attention: Attention) -> ir.Value:
        graph, size, float_type = self._graph, attention.head_size, self._recipe.float_type
        padded = size + -size % _HEAD_MULTIPLE
        switches = attention.long_rope_frequencies is not None
        rotates = switches or attention.rope_frequencies.any() or attention.rope_scale is not None
        fits = not (size % _ROTARY_MULTIPLE or (attention.rotary_size or size) % _ROTARY_MULTIPLE)
        rotates_inside = rotates and fits and not switches
        rotates_before = rotates and not rotates_inside

        parts: list[ir.Value | None] = [qkv, None, None]
        if rotates_before or attention.query_norm or padded != size:
            parts = [self._resize_heads(x, size, padded) for x in self._split(qkv, attention, rotates_before)]
        shape: list[int | str] = ["batch", attention.kv_heads, "capacity", padded]
        names = [f"{attention.layer}.key", f"{attention.layer}.value"]
        mixed, *presents = graph.ops(
            "GroupQueryAttention",
            *parts,
            *(graph.input(f"past_key_values.{name}", shape, float_type) for name in names),
            graph.input("last_positions", ["batch"], np.int32),
            graph.input("longest_length", [], np.int32),
            *(self._rope_tables(attention) if rotates_inside else ()),
            outputs=3,
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=float(attention.scale),
            do_rotary=int(rotates_inside),
            local_window_size=attention.window or -1,
        )
        for present, name in zip(presents, names, strict=True):
            graph.output(present, f"present.{name}", [*shape[:2], "new_capacity", padded], float_type)
        return self._resize_heads(mixed, padded, size)

    def _split(self, qkv: ir.Value, attention: Attention, rotate: bool) -> list[ir.Value]:
        """Queries, keys and values."""
        graph, size = self._graph, attention.head_size
        heads = (attention.heads, attention.kv_heads, attention.kv_heads)
        parts = list(graph.ops("Split", qkv, graph.integers([n * size for n in heads]), outputs=3, axis=-1))
        for index, norm in enumerate((attention.query_norm, attention.key_norm)):
            if norm:
                by_head = graph.op("Reshape", parts[index], graph.integers([0, -1, size]))
                merged = graph.integers([0, -1, heads[index] * size])
                parts[index] = graph.op("Reshape", self._norm(by_head, norm), merged)
            if rotate:
                parts[index] = self._rotate(parts[index], attention, heads[index])
        return parts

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
        by_head = graph.op("Reshape", x, graph.integers([0, 0, -1, size]))
        resized = graph.op("Pad", by_head, graph.integers([0] * 7 + [new_size - size]))
        return graph.op("Reshape", resized, graph.integers([0, 0, -1]))
