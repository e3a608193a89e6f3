"""The recurrent layers, a token at a time. Each takes its state, and gives its result and a new state."""

import numpy as np

from infermux.plugin import Convolution, Decay, DeltaRule, Floats, SelectiveScan
from infermux_reference.functions import FUNCTIONS, sigmoid


def convolve(state: Floats, x: Floats, *, of: Convolution) -> tuple[Floats, Floats]:
    rows = np.concatenate([state, x])
    y = of.bias + sum(rows[tap : tap + len(x)] * weights for tap, weights in enumerate(of.weight.T))
    return FUNCTIONS[of.function](y) if of.function else y, rows[len(x) :].copy()


def follow_delta_rule(
    state: Floats, qkv: Floats, steps: Floats, strengths: Floats, *, of: DeltaRule
) -> tuple[Floats, Floats]:
    *pairs, values = np.split(qkv, [of.key_heads * of.key_size, 2 * of.key_heads * of.key_size], axis=1)
    pairs = [_for_each_head(x, of.key_heads, of.value_heads) for x in pairs]
    queries, keys = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in pairs)
    values, (_, fades) = values.reshape(len(qkv), of.value_heads, 1, -1), _decay(steps, of.decay)
    results = []
    for q, k, v, fade, strength in zip(queries, keys, values, fades, sigmoid(strengths), strict=True):
        state = state * fade
        state += k.swapaxes(1, 2) * (v - k @ state) * strength[:, None, None]
        results.append(q @ state * of.key_size**-0.5)
    return np.reshape(results, (len(qkv), -1)), state


def scan_selectively(
    state: Floats, xbc: Floats, steps: Floats, *, of: SelectiveScan
) -> tuple[Floats, Floats]:
    inputs, pairs = np.split(xbc, [of.heads * of.head_size], axis=1)
    writers, readers = (_for_each_head(x, of.groups, of.heads) for x in np.split(pairs, 2, axis=1))
    inputs, results = inputs.reshape(len(xbc), of.heads, 1, -1), []
    for x, b, c, step, fade in zip(inputs, writers, readers, *_decay(steps, of.decay), strict=True):
        state = state * fade + b.swapaxes(1, 2) * x * step
        results.append(c @ state + of.skip[:, None, None] * x)
    return np.reshape(results, (len(xbc), -1)), state


def _for_each_head(x: Floats, groups: int, heads: int) -> Floats:
    """`[tokens, heads, 1, size]`"""
    return x.reshape(len(x), groups, 1, -1).repeat(heads // groups, axis=1)


def _decay(x: Floats, decay: Decay) -> tuple[Floats, Floats]:
    """The steps, and what they multiply the states by, each `[tokens, heads, 1, 1]`."""
    steps = np.logaddexp(np.float32(0), x + decay.bias)
    return steps[..., None, None], np.exp(steps * decay.rates)[..., None, None]
