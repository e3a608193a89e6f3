"""One call into a compiled decoder."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import Floats
from infermux_openvino.rows import ROWS
from infermux_openvino.runtime import ov


class Ports:
    """A compiled model's inputs by name. They are looked up once, since a search is slow."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self.inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        self._dtypes = {name: port.get_element_type().to_dtype() for name, port in self.inputs.items()}
        self._logits = compiled.output("logits")
        self.vocab_size: int = self._logits.get_partial_shape()[-1].get_length()

    def infer(self, request: ov.InferRequest, feeds: Mapping[str, ArrayLike], rows: list[int]) -> Floats:
        """The logits of the tokens at `rows`. Feeds that the model does not take are left out."""
        for name, values in {**feeds, ROWS: rows or [0]}.items():
            if name in self.inputs:
                request.set_tensor(self.inputs[name], ov.Tensor(np.asarray(values, self._dtypes[name])))
        # `infer` would copy every output, and run on this thread, outside OpenVINO's own arena.
        request.start_async()
        request.wait()
        logits: Floats = request.get_tensor(self._logits).data.reshape(-1, self.vocab_size)
        return logits if ROWS in self.inputs else logits[rows]
