"""Activation functions and the RMS norm."""

import math
from collections.abc import Callable

import numpy as np

from infermux.plugin import Floats, Function, Norm

_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Floats) -> Floats:
    result: Floats = (1 + np.tanh(x / 2)) / 2  # A form that cannot overflow.
    return result


FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def normalize(x: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return x
    result: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * norm.weight
    return result
