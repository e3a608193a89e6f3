"""The small layers that follow pooling. They see one row for each text, so NumPy computes them in float32."""

import math
from collections.abc import Callable

import attrs
import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.operations import Function
from infermux.contract.protocols import Floats

Layer = Callable[[Floats], Floats]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


FUNCTIONS: dict[Function, Layer] = {
    "gelu": lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2,
    "gelu_tanh": lambda x: x * sigmoid(np.asarray(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x.clip(min=0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "tanh": np.tanh,
}
_TORCH_CLASSES: dict[str, Layer] = {
    "Identity": np.asarray,
    **{name: FUNCTIONS[name.lower()] for name in ("GELU", "ReLU", "Sigmoid", "SiLU", "Tanh")},  # type: ignore[index]
}


def torch_function(path: object, model: str) -> Layer:
    """By its class, as in `torch.nn.modules.activation.Tanh`."""
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.") or name not in _TORCH_CLASSES:
        raise ModelError(
            f"{model} has the activation function {path}, which is not supported. PyTorch's "
            f"{', '.join(_TORCH_CLASSES)} are."
        )
    return _TORCH_CLASSES[name]


@attrs.frozen(eq=False)
class Affine:
    #: `[outputs, inputs]`
    weight: Floats
    bias: Floats | None = None

    def __call__(self, x: Floats) -> Floats:
        # Not BLAS, whose threads would go on spinning against the runtime's.
        y: Floats = np.einsum("ti,oi->to", x, self.weight)
        return y if self.bias is None else y + self.bias


@attrs.frozen(eq=False)
class Standardize:
    """Layer norm."""

    weight: Floats
    bias: Floats
    epsilon: float

    def __call__(self, x: Floats) -> Floats:
        spread = np.sqrt(x.var(axis=1, keepdims=True) + self.epsilon)
        return np.asarray((x - x.mean(axis=1, keepdims=True)) / spread * self.weight + self.bias)


def to_unit_length(x: Floats) -> Floats:
    return np.asarray(x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12))
