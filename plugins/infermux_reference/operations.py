"""Records an architecture as a list of NumPy functions. A value is the index of the one that makes it."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from infermux.plugin import (
    Activation,
    Adapter,
    Attention,
    Embeddings,
    Feature,
    Floats,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    require_handled,
)
from infermux_reference.functions import FUNCTIONS, normalize

#: Keys and values by layer, each `[kv_heads, tokens, head_size]`. The arrays are replaced, never changed.
Layers = dict[int, tuple[Floats, Floats]]


@attrs.frozen(kw_only=True)
class Context:
    tokens: list[int]
    start: int
    logit_rows: int
    layers: Layers
    adapter: Adapter | None
    long_context: bool
    embeddings: Embeddings | None


class NumpyOperations:
    def __init__(self) -> None:
        self.cache_bytes_per_token = 0
        #: Those that depend on the architecture.
        self.features: set[Feature] = set()
        self._program: list[tuple[Callable[..., Floats], tuple[int, ...]]] = []
        self._last_reader: dict[int, int] = {}
        self._matrices: dict[str, Floats] = {}

    def run(self, context: Context) -> Floats:
        values: dict[int, Floats] = {}
        for index, (function, inputs) in enumerate(self._program):
            result = function(context, *(values[i] for i in inputs))
            values = {i: value for i, value in values.items() if self._last_reader[i] > index}
            values[index] = result
        return result

    def embedding(self, table: Matrix) -> int:
        weights = self._load(table)
        return self._record(lambda context: weights[context.tokens])

    def replace_rows(self, x: int) -> int:
        self.features.add(Feature.INPUT_EMBEDDINGS)
        return self._record(_replace_rows, x)

    def linear(self, x: int, linear: Linear) -> int:
        require_handled(linear, ("weight", "bias", "lora_rank"), "reference")
        weights, bias = self._load(linear.weight), 0 if linear.bias is None else linear.bias
        if linear.lora_rank:
            self.features.add(Feature.LORA)

        def product(context: Context, x: Floats) -> Floats:
            y: Floats = x @ weights.T + bias
            if linear.lora_rank and context.adapter:
                down, up = context.adapter.matrices[linear.weight.name]
                y += x @ down.T @ up.T
            return y

        return self._record(product, x)

    def norm(self, x: int, norm: Norm) -> int:
        require_handled(norm, ("weight", "epsilon"), "reference")
        return self._record(lambda _, x: normalize(x, norm), x)

    def attention(self, qkv: int, attention: Attention) -> int:
        shape = ("layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm")
        rope = ("rope_frequencies", "rotary_size", "rope_scale", "long_rope_frequencies")
        require_handled(attention, shape + rope, "reference")
        self.cache_bytes_per_token += 2 * attention.kv_heads * attention.head_size * 4
        return self._record(lambda context, qkv: _attend(context, qkv, attention), qkv)

    def activation(self, x: int, activation: Activation) -> int:
        require_handled(activation, ("function", "size"), "reference")
        function, size = FUNCTIONS[activation.function], activation.size
        return self._record(lambda _, x: function(x[:, :size]) * x[:, size:], x)

    def add(self, a: int, b: int) -> int:
        return self._record(lambda _, a, b: a + b, a, b)

    def wanted_rows(self, x: int) -> int:
        return self._record(lambda context, x: x[len(x) - context.logit_rows :], x)

    def apply(self, x: int, function: Function) -> int:
        return self._record(lambda _, x: FUNCTIONS[function](x), x)

    def multiply(self, a: int, b: int) -> int:
        return self._record(lambda _, a, b: a * b, a, b)

    def scale(self, x: int, factor: float) -> int:
        return self._record(lambda _, x: x * factor, x)

    def scale_by_position(self, x: int, growth: float, period: int) -> int:
        def scaled(context: Context, x: Floats) -> Floats:
            periods = np.arange(context.start, context.start + len(x))[:, None] // period
            return np.asarray(x * (1 + growth * np.log1p(periods)), np.float32)

        return self._record(scaled, x)

    def columns(self, x: int, start: int, stop: int) -> int:
        return self._record(lambda _, x: x[:, start:stop], x)

    def concatenate(self, parts: Sequence[int]) -> int:
        return self._record(lambda _, *parts: np.concatenate(parts, axis=1), *parts)

    def grouped_norm(self, x: int, norm: Norm, width: int) -> int:
        size = len(norm.weight)
        return self._record(lambda _, x: normalize(x.reshape(-1, size), norm).reshape(-1, width), x)

    def layer_norm(self, x: int, norm: LayerNorm) -> int:
        rms = Norm(weight=norm.weight, epsilon=norm.epsilon)
        return self._record(lambda _, x: normalize(x - x.mean(axis=1, keepdims=True), rms) + norm.bias, x)

    def _load(self, matrix: Matrix) -> Floats:
        if matrix.name not in self._matrices:
            self._matrices[matrix.name] = matrix.load()
        return self._matrices[matrix.name]

    def _record(self, function: Callable[..., Floats], *inputs: int) -> int:
        self._last_reader |= dict.fromkeys(inputs, len(self._program))
        self._program.append((function, inputs))
        return len(self._program) - 1


def _replace_rows(context: Context, x: Floats) -> Floats:
    if context.embeddings:
        x = x.copy()
        x[list(context.embeddings.positions)] = context.embeddings.rows
    return x


def _attend(context: Context, qkv: Floats, attention: Attention) -> Floats:
    count, size, kv_heads = len(qkv), attention.head_size, attention.kv_heads
    positions = np.arange(context.start, context.start + count)
    heads = qkv.reshape(count, -1, size).transpose(1, 0, 2)  # [heads, tokens, size]
    queries, keys, values = np.split(heads, [attention.heads, attention.heads + kv_heads])
    frequencies = attention.rope_frequencies
    if context.long_context and attention.long_rope_frequencies is not None:
        frequencies = attention.long_rope_frequencies
    angles = positions[:, None].astype(np.float32) * frequencies
    queries = _rotate(normalize(queries, attention.query_norm), angles, attention)
    keys = _rotate(normalize(keys, attention.key_norm), angles, attention)
    if context.start:
        past_keys, past_values = context.layers[attention.layer]
        keys = np.concatenate([past_keys[:, : context.start], keys], axis=1)
        values = np.concatenate([past_values[:, : context.start], values], axis=1)
    context.layers[attention.layer] = keys, np.ascontiguousarray(values)

    grouped = queries.reshape(kv_heads, -1, count, size) * attention.scale
    scores = grouped @ keys[:, None].swapaxes(-1, -2)  # [kv_heads, group, tokens, all tokens]
    distances = positions[:, None] - np.arange(keys.shape[1])
    seen = (distances >= 0) & (distances < (attention.window or keys.shape[1]))
    scores += np.where(seen, np.float32(0), np.float32("-inf"))
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Floats = weights @ values[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(attention.heads, count, size).transpose(1, 0, 2).reshape(count, -1)


def _rotate(x: Floats, angles: Floats, attention: Attention) -> Floats:
    size, scale = attention.rotary_size or attention.head_size, attention.rope_scale or 1
    first, second, rest = np.split(x, [size // 2, size], axis=-1)
    cos, sin = np.cos(angles) * scale, np.sin(angles) * scale
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
