"""What a kind of device supplies to the graph."""

from typing import Any, Protocol

import attrs

from infermux_mlc.program import Heads, Node

PrimFunc = Any


@attrs.frozen(kw_only=True)
class CacheKernels:
    """The functions that TVM's paged cache is made with."""

    append: PrimFunc
    prefill_new: PrimFunc
    prefill_cached: PrimFunc
    decode: PrimFunc
    merge: PrimFunc
    split_and_rotate: PrimFunc
    copy_page: PrimFunc


class Kernels(Protocol):
    #: Whether a lone row gets kernels of its own.
    specializes: bool
    #: For TVM's `PassContext`.
    pass_options: dict[str, Any]

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        """Takes the node's inputs, its parameters (or the wanted rows' positions), and its result."""

    def last_row(self, width: int) -> PrimFunc: ...

    def cache(self, heads: Heads) -> CacheKernels: ...

    def schedule(self, module: Any) -> Any:
        """The module, with every kernel ready for its device."""
