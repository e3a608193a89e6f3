"""The activation functions in terms of `exp`, which every device has, and which our CPU kernels vectorise."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

Expr = Any

# Abramowitz and Stegun's 7.1.26, highest power first. It gives erfc to within 1.5e-7.
_ERFC_TERMS, _ERFC_SLOPE = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911


def function_of(
    name: str, x: Expr, *, exp: Callable[[Expr], Expr], constant: Callable[[float], Expr]
) -> Expr:
    """`constant` gives a number in the type of `x`."""
    one = constant(1.0)

    def over_logistic(top: Expr, slope: Expr) -> Expr:
        return top / (one + exp(x * slope))

    match name:
        case "silu":
            return over_logistic(x, constant(-1.0))
        case "sigmoid":
            return over_logistic(one, constant(-1.0))
        case "tanh":
            return over_logistic(constant(2.0), constant(-2.0)) - one
        case "gelu_tanh":  # 1 + tanh(y) is 2 * sigmoid(2 * y).
            linear = math.sqrt(8 / math.pi)
            return over_logistic(x, constant(-linear) - constant(linear * 0.044715) * x * x)
        case "relu":
            return tirx.max(x, constant(0.0))
        case "gelu":  # relu(x), less |x| times the normal distribution's tail beyond it.
            size = tirx.max(x, constant(0.0) - x)
            step, series = one / (one + size * constant(_ERFC_SLOPE / math.sqrt(2))), constant(0.0)
            for term in _ERFC_TERMS:
                series = (series + constant(term / 2)) * step
            return tirx.max(x, constant(0.0)) - size * series * exp(x * x * constant(-0.5))
    raise NotImplementedError(f"There is no kernel for the function {name}")
