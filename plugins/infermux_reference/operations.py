"""Records an architecture as a list of NumPy functions. A value is the index of the one that makes it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from infermux.plugin import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Feature,
    Floats,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    SelectiveScan,
    require_handled,
)
from infermux_reference.attention import append_and_attend, attend
from infermux_reference.context import Context
from infermux_reference.experts import Mixture
from infermux_reference.functions import FUNCTIONS, normalize
from infermux_reference.recurrence import convolve, follow_delta_rule, scan_selectively


class NumpyOperations:
    def __init__(self) -> None:
        self.cache_bytes_per_token = self.state_bytes = 0
        #: Those that depend on the architecture.
        self.features: set[Feature] = set()
        self._program: list[tuple[Callable[..., Floats], tuple[int, ...]]] = []
        self._last_reader: dict[int, int] = {}
        self._matrices: dict[str, Floats] = {}

    def run(self, context: Context) -> Floats:
        values: dict[int, Floats] = {}
        for index, (function, inputs) in enumerate(self._program):
            result = function(context, *(values[i] for i in inputs))
            values = {i: value for i, value in values.items() if self._last_reader.get(i, 0) > index}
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

    def attention(self, qkv: int, attention: Attention, sinks: Floats | None = None) -> int:
        shape = ("layer", "heads", "kv_heads", "head_size", "scale", "window", "query_norm", "key_norm")
        rope = ("rope_frequencies", "rotary_size", "rope_scale", "long_rope_frequencies")
        require_handled(attention, shape + rope, "reference")
        self.cache_bytes_per_token += 2 * attention.kv_heads * attention.head_size * 4
        return self._record(partial(append_and_attend, of=attention, sinks=sinks), qkv)

    sink_attention = attention

    def shared_attention(self, queries: int, attention: Attention) -> int:
        return self._record(partial(attend, of=attention), queries)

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

    def weigh(self, x: int, weights: Floats) -> int:
        return self._record(lambda _, x: x * weights, x)

    def multiply_groups(self, x: int, factors: int, size: int, width: int) -> int:
        return self._record(lambda _, x, factors: x * factors.repeat(size, axis=1), x, factors)

    def grouped_columns(self, x: int, start: int, stop: int, size: int, width: int) -> int:
        picked = np.arange(width).reshape(-1, size)[:, start:stop].reshape(-1)
        return self._record(lambda _, x: x[:, picked], x)

    def experts(self, x: int, scores: int, experts: Experts) -> int:
        mixture = Mixture(experts, self._load)
        return self._record(lambda _, x, scores: mixture.mix(x, scores), x, scores)

    def convolution(self, x: int, convolution: Convolution) -> int:
        width, taps = convolution.weight.shape
        return self._recur(partial(convolve, of=convolution), convolution.layer, (taps - 1, width), x)

    def delta_rule(self, qkv: int, steps: int, strengths: int, rule: DeltaRule) -> int:
        shape = (rule.value_heads, rule.key_size, rule.value_size)
        return self._recur(partial(follow_delta_rule, of=rule), rule.layer, shape, qkv, steps, strengths)

    def selective_scan(self, xbc: int, steps: int, scan: SelectiveScan) -> int:
        shape = (scan.heads, scan.state_size, scan.head_size)
        return self._recur(partial(scan_selectively, of=scan), scan.layer, shape, xbc, steps)

    def _recur(
        self, advance: Callable[..., tuple[Floats, Floats]], layer: int, shape: tuple[int, ...], *inputs: int
    ) -> int:
        empty = np.zeros(shape, np.float32)
        self.state_bytes += empty.nbytes

        def run(context: Context, *inputs: Floats) -> Floats:
            result, context.states[layer] = advance(context.states.get(layer, empty), *inputs)
            return result

        return self._record(run, *inputs)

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
