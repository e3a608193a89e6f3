"""What the decoder must know of an ONNX graph: its weights' type, its inputs, and the layout of its cache."""

from math import prod
from pathlib import Path

import attrs
import cattrs.preconf.json
import numpy as np

from infermux.plugin import ModelFiles
from infermux_onnxruntime.decode.feeds import Input

_JSON = cattrs.preconf.json.make_converter()
#: A layer's old keys are dropped only where a sequence can grow to this many of its windows.
LEAST_WINDOWS = 4


@attrs.frozen(kw_only=True)
class CacheTensor:
    """`[batch, heads, tokens, head_size]`"""

    past: str
    present: str
    heads: int
    head_size: int
    dtype: str
    #: Set where the graph lets the tokens before the last so many be dropped. The tensor is then a ring.
    window: int | None = None

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.head_size * np.dtype(self.dtype).itemsize


@attrs.frozen(kw_only=True)
class StateTensor:
    """A recurrent layer's state: `[batch, *shape]`."""

    past: str
    present: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


@attrs.frozen(kw_only=True)
class Interface:
    weights: str
    activations: str
    #: The inputs that change with each step.
    inputs: dict[str, Input]
    adapter_inputs: dict[str, Input]
    cache: tuple[CacheTensor, ...]
    states: tuple[StateTensor, ...]
    #: An export whose attention does its own sliding refuses a cache with less room than its window.
    least_capacity: int
    vocab_size: int
    #: False where the exporter kept only the last token's logits.
    has_all_rows: bool
    #: Whether each layer updates its past in place, so that one buffer can be both past and present.
    appends_in_place: bool
    #: Whether a run takes several sequences, and none of them affects another.
    takes_batches: bool

    @property
    def pasts(self) -> tuple[CacheTensor | StateTensor, ...]:
        return (*self.cache, *self.states)

    @property
    def window(self) -> int:
        """The longest of the rings' windows, or 0."""
        return max((tensor.window or 0 for tensor in self.cache), default=0)

    def without_rings(self) -> "Interface":
        return attrs.evolve(self, cache=tuple(attrs.evolve(tensor, window=None) for tensor in self.cache))


def read_interface(path: Path, model: ModelFiles) -> Interface:
    from infermux_onnxruntime.decode.graph_reader import (
        read_graph,  # onnx takes longer to import than a model to load.
    )

    return read_graph(path, model)


def save_interface(path: Path, model: ModelFiles) -> None:
    """Beside the graph at `path`, for `saved_interface`."""
    _beside(path).write_text(_JSON.dumps(read_interface(path, model)), encoding="utf-8")


def saved_interface(path: Path) -> Interface:
    return _JSON.loads(_beside(path).read_bytes(), Interface)


def _beside(path: Path) -> Path:
    return path.with_name("infermux-interface.json")
