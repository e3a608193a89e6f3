"""The inputs and outputs of a run, bound in advance."""

from collections.abc import Mapping

from infermux_onnxruntime.decode.feeds import (
    OTHER_CHANGING_INPUTS,
    POSITION_INPUTS,
    RING_POSITION_INPUTS,
    Array,
)
from infermux_onnxruntime.decode.interface import CacheTensor, StateTensor
from infermux_onnxruntime.runtime import ort


class Binding:
    def __init__(self, session: ort.InferenceSession, constants: Mapping[str, Array]) -> None:
        self._session = session
        self.io = session.io_binding()
        self.io.bind_output("logits")  # The first output.
        self._bind_inputs(constants)

    def run(self, feeds: Mapping[str, Array]) -> Array:
        """The logits."""
        self._bind_inputs(feeds)
        self._session.run_with_iobinding(self.io)
        logits: Array = self.io.get_outputs_as_ortvaluevector()[0].numpy()
        self.io.bind_output("logits")  # The next step may want another shape.
        return logits

    def _bind_inputs(self, feeds: Mapping[str, Array]) -> None:
        for name, array in feeds.items():
            self.io.bind_cpu_input(name, array)


class HostBinding(Binding):
    """The CPU reads and writes our own arrays, so decoding steps of one shape bind and allocate nothing."""

    _feeds: Mapping[str, Array] = {}
    _logits: Array
    _row: Array
    #: Whether the last run took one token of one sequence, so that `decode` can follow it.
    is_decoding = False

    def share(self, tensor: CacheTensor | StateTensor, array: Array) -> None:
        """As both past and present."""
        value = ort.OrtValue.ortvalue_from_numpy(array)
        self.io.bind_ortvalue_input(tensor.past, value)
        self.io.bind_ortvalue_output(tensor.present, value)

    def run(self, feeds: Mapping[str, Array]) -> Array:
        if self._feeds and all(self._feeds[name].shape == array.shape for name, array in feeds.items()):
            for name, array in feeds.items():
                self._feeds[name][...] = array
            self._session.run_with_iobinding(self.io)
            return self._logits
        self.io.bind_output("logits")
        self._feeds, self.is_decoding = {}, False
        logits = super().run(feeds)
        if feeds["input_ids"].shape[1] == 1:
            self._feeds, self._logits = feeds, logits
            self.io.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
            self._prepare_decoding()
        return logits

    def decode(self, token: int, position: int, dropped: int) -> Array:
        """`run` for the next token, without the cost of building its inputs."""
        self._token[0] = token
        for cell, offset in self._positions:
            cell[0] = position + offset
        for cell, offset in self._ring_positions:
            cell[0] = position - dropped + offset
        self._session.run_with_iobinding(self.io)
        return self._row

    def _prepare_decoding(self) -> None:
        cells = {name: array.reshape(-1).data for name, array in self._feeds.items()}
        self._token, self._row = cells["input_ids"], self._logits[0]
        self._positions, self._ring_positions = (
            [(cells[name], offset) for name, offset in offsets.items() if name in cells]
            for offsets in (POSITION_INPUTS, RING_POSITION_INPUTS)
        )
        self.is_decoding = len(self._token) == 1 and not cells.keys() & OTHER_CHANGING_INPUTS
