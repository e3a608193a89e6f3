"""A stateless network, which the speech, vision and image pipelines are written over."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from infermux.contract.errors import ClosedError, InferenceError, InputError, reraised_as

if TYPE_CHECKING:
    import onnx

Arrays = dict[str, NDArray[Any]]


@attrs.frozen(kw_only=True)
class Port:
    """An input or an output of a graph."""

    dtype: np.dtype[Any]
    #: `None` stands for a size that each call chooses.
    shape: tuple[int | None, ...]

    @classmethod
    def of_onnx(cls, graph: "onnx.GraphProto") -> tuple[dict[str, "Port"], dict[str, "Port"]]:
        """The inputs and the outputs that a file declares, for a runtime that does not tell."""
        from onnx.helper import tensor_dtype_to_np_dtype  # It is slow to import.

        def port(tensor: "onnx.TypeProto.Tensor") -> Port:
            shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
            return cls(dtype=tensor_dtype_to_np_dtype(tensor.elem_type), shape=shape)

        weights = {tensor.name for tensor in graph.initializer}
        inputs = {
            value.name: port(value.type.tensor_type) for value in graph.input if value.name not in weights
        }
        return inputs, {value.name: port(value.type.tensor_type) for value in graph.output}


class Graph(ABC):
    """An ONNX file on one device. It keeps nothing between calls, and computes in the file's own types."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]

    @abstractmethod
    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        """Every output, in arrays that stay the caller's. `inputs` are left unchanged."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class CheckedGraph(Graph):
    """What a pipeline gets. The backend's graph sees one call at a time, with contiguous arrays that fit."""

    def __init__(self, graph: Graph, description: str) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._graph: Graph | None = graph
        self._description = description
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        if inputs.keys() != self.inputs.keys():
            raise InputError(f"{self._description} takes {list(self.inputs)}, not {list(inputs)}.")
        arrays = {name: self._fitted(name, values) for name, values in inputs.items()}
        with self._lock, reraised_as(InferenceError, f"{self._description} failed"):
            if self._graph is None:
                raise ClosedError(f"{self._description} is closed.")
            return self._graph.run(arrays)

    def close(self) -> None:
        with self._lock:
            graph, self._graph = self._graph, None
            if graph is not None:
                graph.close()

    def _fitted(self, name: str, values: ArrayLike) -> NDArray[Any]:
        port = self.inputs[name]
        try:
            array = np.asarray(values, port.dtype, order="C")
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{self._description} takes {name} as {port.dtype}: {error}") from None
        if array.ndim != len(port.shape) or any(
            wanted not in (None, size) for wanted, size in zip(port.shape, array.shape, strict=True)
        ):
            raise InputError(
                f"{self._description} takes {name} in the shape {port.shape}, not {array.shape}."
            )
        return array
