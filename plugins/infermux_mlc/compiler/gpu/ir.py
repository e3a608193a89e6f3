"""From tensor expressions to functions."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

Expr = Any
PrimFunc = Any
Tensor = Any


def dimension(name: str) -> Expr:
    return tirx.Var(name, "int64")


def kernel(inputs: Sequence[Tensor], shape: Sequence[Expr], value: Callable[..., Expr]) -> PrimFunc:
    return private([*inputs, te.compute(shape, value, name="result")])


def private(tensors: Sequence[Tensor]) -> PrimFunc:
    return te.create_prim_func(tensors, index_dtype_override="int64").without_attr("global_symbol")
