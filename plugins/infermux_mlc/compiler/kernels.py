"""What a kind of device supplies to the graph."""

from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from infermux_mlc.format.program import Heads, Node

PrimFunc = Any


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
    #: Whether attention takes a window.
    slides: bool
    #: For TVM's `PassContext`.
    pass_options: Mapping[str, Any]

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        """Takes the node's inputs, its parameters, any positions that it needs, and its result."""

    def attention_argument(self, node: Node) -> float:
        """The one number that TVM's cache hands on from a layer to the attention kernels."""

    def rotate(self, node: Node, heads: Heads, *, one_row: bool) -> PrimFunc:
        """Normalises and rotates the queries and keys, and scales the queries. Rows come split into heads."""

    def last_row(self, width: int) -> PrimFunc: ...

    def cache(self, heads: Heads) -> CacheKernels: ...

    def schedule(self, module: Any) -> Any:
        """The module, with every kernel ready for its device."""
