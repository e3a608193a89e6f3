"""The inputs and outputs of a run, bound in advance."""

from collections.abc import Mapping

from infermux_onnxruntime.feeds import Array
from infermux_onnxruntime.runtime import ort
from infermux_onnxruntime.survey import CacheTensor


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

    def share(self, tensor: CacheTensor, array: Array) -> None:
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
        self._feeds, logits = {}, super().run(feeds)
        if feeds["input_ids"].shape[1] == 1:
            self._feeds, self._logits = feeds, logits
            self.io.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
        return logits
