"""What the decoder must know of an ONNX graph: its weights' type, its inputs, and the layout of its cache."""

from pathlib import Path

import attrs
import cattrs.preconf.json
import numpy as np

from infermux.plugin import ModelFiles
from infermux_onnxruntime.decode.feeds import Input

_JSON = cattrs.preconf.json.make_converter()


@attrs.frozen(kw_only=True)
class CacheTensor:
    """`[batch, heads, tokens, head_size]`"""

    past: str
    present: str
    heads: int
    head_size: int
    dtype: str

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.head_size * np.dtype(self.dtype).itemsize


@attrs.frozen(kw_only=True)
class Interface:
    weights: str
    activations: str
    #: The inputs that change with each step.
    inputs: dict[str, Input]
    adapter_inputs: dict[str, Input]
    cache: tuple[CacheTensor, ...]
    vocab_size: int
    #: False where the exporter kept only the last token's logits.
    has_all_rows: bool
    #: Whether attention appends to the past in place, so that one buffer can be both past and present.
    appends_in_place: bool
    #: Whether a run takes several sequences, and none of them affects another.
    takes_batches: bool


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
