"""Importing a module registers its kernels."""

from infermux_mlc.compiler.cpu import (  # noqa: F401
    attention,
    elementwise,
    embedding,
    experts,
    inputs,
    matmul,
    pages,
    recurrence,
    rotation,
    rows,
    self_attention,
)
from infermux_mlc.compiler.cpu.task import KERNELS

__all__ = ["KERNELS"]
