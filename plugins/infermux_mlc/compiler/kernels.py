"""What a kind of device supplies to the graph."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from infermux_mlc.format.program import Heads, Node

PrimFunc = Any

#: Each activation is `x * sigmoid(a * x + b * x³)`, since `1 + tanh(y)` is `2 * sigmoid(2 * y)`.
GATE_TERMS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)}


@attrs.frozen(kw_only=True)
class CacheKernels:
    """The functions that TVM's paged cache is made with."""

    append: PrimFunc
    prefill_new: PrimFunc
    prefill_cached: PrimFunc
    decode: PrimFunc
    merge: PrimFunc
    split: PrimFunc
    copy_page: PrimFunc


class Kernels(Protocol):
    #: Whether a lone row gets kernels of its own.
    specializes: bool
    #: Whether attention takes a window. TVM's cache has no room for one, so it travels as the scale.
    slides: bool
    #: For TVM's `PassContext`.
    pass_options: Mapping[str, Any]

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        """Takes the node's inputs, its parameters (or the wanted rows' positions), and its result."""

    def rotate(self, node: Node, heads: Heads, *, one_row: bool) -> PrimFunc:
        """Normalises and rotates the queries and keys, and scales the queries. Rows come split into heads."""

    def last_row(self, width: int) -> PrimFunc: ...

    def cache(self, heads: Heads) -> CacheKernels: ...

    def schedule(self, module: Any) -> Any:
        """The module, with every kernel ready for its device."""
