"""Causal attention over a cache that holds every token."""

import numpy as np

from infermux.plugin import Attention, Floats, Norm
from infermux_reference.context import Context
from infermux_reference.functions import normalize


def append_and_attend(context: Context, qkv: Floats, *, of: Attention, sinks: Floats | None = None) -> Floats:
    widths = np.cumsum([of.heads, of.kv_heads]) * of.head_size
    queries, keys, values = np.split(qkv, widths, axis=1)
    keys, values = _rotate(context, _by_head(keys, of), of.key_norm, of), _by_head(values, of)
    if context.start:
        past_keys, past_values = context.layers[of.layer]
        keys = np.concatenate([past_keys[:, : context.start], keys], axis=1)
        values = np.concatenate([past_values[:, : context.start], values], axis=1)
    context.layers[of.layer] = keys, np.ascontiguousarray(values)
    return attend(context, queries, of=of, sinks=sinks)


def attend(context: Context, queries: Floats, *, of: Attention, sinks: Floats | None = None) -> Floats:
    count, (keys, values) = len(queries), context.layers[of.layer]
    queries = _rotate(context, _by_head(queries, of), of.query_norm, of) * of.scale
    scores = queries.reshape(of.kv_heads, -1, count, of.head_size) @ keys[:, None].swapaxes(-1, -2)
    distances = _positions(context, count) - np.arange(keys.shape[1])
    seen = (distances >= 0) & (distances < (of.window or keys.shape[1]))
    scores += np.where(seen, np.float32(0), np.float32("-inf"))  # [kv_heads, group, tokens, all tokens]
    sink = np.float32("-inf") if sinks is None else sinks.reshape(of.kv_heads, -1, 1, 1)
    top = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    weights = np.exp(scores - top)
    mixed: Floats = weights @ values[:, None] / (weights.sum(axis=-1, keepdims=True) + np.exp(sink - top))
    return mixed.reshape(of.heads, count, -1).transpose(1, 0, 2).reshape(count, -1)


def _by_head(x: Floats, of: Attention) -> Floats:
    """`[heads, tokens, size]`"""
    return x.reshape(len(x), -1, of.head_size).transpose(1, 0, 2)


def _positions(context: Context, count: int) -> np.ndarray:
    return np.arange(context.start, context.start + count)[:, None]


def _rotate(context: Context, x: Floats, norm: Norm | None, of: Attention) -> Floats:
    frequencies = of.rope_frequencies
    if context.long_context and of.long_rope_frequencies is not None:
        frequencies = of.long_rope_frequencies
    angles = _positions(context, x.shape[1]).astype(np.float32) * frequencies
    size, scale = of.rotary_size or of.head_size, of.rope_scale or 1
    first, second, rest = np.split(normalize(x, norm), [size // 2, size], axis=-1)
    cos, sin = np.cos(angles) * scale, np.sin(angles) * scale
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
