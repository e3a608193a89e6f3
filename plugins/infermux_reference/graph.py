"""Runs an ONNX file with the standard's own NumPy evaluator: exact, and slow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import threadpoolctl
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from infermux.plugin import Floats, Graph, Port


class MultiHeadAttention(OpRun):
    """The plain form of ONNX Runtime's operator, which the standard lacks. Its name is the class's."""

    op_domain = "com.microsoft"

    def _run(self, queries: Floats, keys: Floats, values: Floats, *, num_heads: int) -> tuple[Floats]:
        q, k, v = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (queries, keys, values))
        scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = weights / weights.sum(axis=-1, keepdims=True) @ v
        return (mixed.swapaxes(1, 2).reshape(queries.shape),)


class ReferenceGraph(Graph):
    def __init__(self, path: Path, threads: int) -> None:
        model = onnx.load(path)
        self.inputs, self.outputs = Port.of_onnx(model.graph)
        self._evaluator = ReferenceEvaluator(model, new_ops=[MultiHeadAttention])
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._threads = threads

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self._blas.limit(limits=self._threads), np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(inputs))
        # Copied, since a result may be a view of an input or a weight.
        return {name: np.array(result) for name, result in zip(self.outputs, results, strict=True)}

    def close(self) -> None:
        del self._evaluator
