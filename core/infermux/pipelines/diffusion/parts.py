"""The subfolders of an export: a network each, with its config."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ModelError
from infermux.contract.files import read_json
from infermux.contract.graph import Arrays
from infermux.models.layout import DIFFUSION_EXPORT

#: The milliseconds that one call of `paint` has spent in each network.
Clocks = defaultdict[str, float]


class Network:
    def __init__(self, request: LoadRequest, name: str) -> None:
        folder = request.model.path.parent / name
        self.name = name
        self._config_file = folder / "config.json"
        self.config = read_json(self._config_file)
        self.graph = request.load_graph(folder / "model.onnx")

    def required(self, key: str) -> Any:
        if self.config.get(key) is None:
            raise ModelError(f"{self._config_file} lacks '{key}'. Export the model again: {DIFFUSION_EXPORT}")
        return self.config[key]

    def run(self, inputs: Mapping[str, NDArray[Any]], clocks: Clocks) -> Arrays:
        started = time.perf_counter()
        outputs = self.graph.run(inputs)
        clocks[self.name] += (time.perf_counter() - started) * 1000
        return outputs


class Parts:
    """Opens an export's networks, and closes them together."""

    def __init__(self, request: LoadRequest) -> None:
        self.folder = request.model.path.parent
        self._request = request
        self._opened = ExitStack()

    def __contains__(self, name: str) -> bool:
        return (self.folder / name / "model.onnx").is_file()

    def open(self, name: str, inputs: Collection[str], outputs: Collection[str]) -> Network:
        """The network in that subfolder, which must take just `inputs`, and give at least `outputs`."""
        remedy = f"Export the model again: {DIFFUSION_EXPORT}"
        if name not in self:
            raise ModelError(f"{self._request.model.name} has no {name}/model.onnx. {remedy}")
        self._request.progress(f"load {name}", 0, 1)
        network = Network(self._request, name)
        graph = self._opened.enter_context(network.graph)
        if unexpected := (graph.inputs.keys() ^ set(inputs)) | (set(outputs) - graph.outputs.keys()):
            raise ModelError(
                f"The {name} of {self._request.model.name} differs from that of plain Stable Diffusion or "
                f"SD3 in its inputs or outputs: {', '.join(sorted(unexpected))}. {remedy}"
            )
        self._request.progress(f"load {name}", 1, 1)
        return network

    def close(self) -> None:
        self._opened.close()
