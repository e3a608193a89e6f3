"""Recurrent layers, which sum up all earlier tokens in a state of fixed size. Each state starts as zeros."""

from typing import Literal, Protocol, TypeVar

import attrs

from infermux.contract.protocols import Floats

T = TypeVar("T")

RECURRENT_OPERATIONS = frozenset({"convolution", "delta_rule", "selective_scan"})


@attrs.frozen(kw_only=True)
class Convolution:
    """Each column becomes a weighted sum of its last few values. The state holds those before the step."""

    #: Counts the model's recurrent layers of every kind, from 0.
    layer: int
    #: `[width, taps]`. The last tap is the token's own.
    weight: Floats
    bias: Floats
    #: Applied to the result.
    function: Literal["silu"] | None


@attrs.frozen(kw_only=True)
class Decay:
    """How fast each head forgets: a token multiplies its state by `exp(rates * step)`.

    There, `step = softplus(x + bias)`, and `x` is the token's value for that head in the input `steps`.
    """

    #: Negative.
    rates: Floats
    bias: Floats


@attrs.frozen(kw_only=True)
class DeltaRule:
    """Gated DeltaNet. Each value head has a state `S` of `[key_size, value_size]`, and each token does:

        q, k = each over sqrt(its sum of squares + 1e-6)
        S *= decay
        S += outer(k, sigmoid(strength) * (v - k @ S))
        result = q @ S / sqrt(key_size)

    Consecutive value heads share a query and a key head.
    """

    layer: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decay: Decay


@attrs.frozen(kw_only=True)
class SelectiveScan:
    """Mamba 2. Each head has a state `S` of `[state_size, head_size]`, and each token does:

        S = S * decay + outer(B, step * x)
        result = C @ S + skip * x

    Consecutive heads share the `B` and `C` of their group.
    """

    layer: int
    heads: int
    groups: int
    head_size: int
    state_size: int
    decay: Decay
    #: `[heads]`
    skip: Floats


class RecurrentOperations(Protocol[T]):
    def convolution(self, x: T, convolution: Convolution) -> T: ...

    def delta_rule(self, qkv: T, steps: T, strengths: T, rule: DeltaRule) -> T:
        """A row of `qkv` holds all the query heads, then the key heads, then the value heads."""

    def selective_scan(self, xbc: T, steps: T, scan: SelectiveScan) -> T:
        """A row of `xbc` holds every head's `x`, then each group's `B`, then each group's `C`."""
