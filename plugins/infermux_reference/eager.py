"""The same operations, computed at once on one text. No weights are kept, so a model of any size fits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infermux.plugin import Floats, Matrix
from infermux_reference.context import Context
from infermux_reference.operations import NumpyOperations


class EagerOperations(NumpyOperations):
    """Its values are arrays, in place of numbers."""

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__()
        self._context = Context(
            tokens=list(tokens),
            start=0,
            logit_rows=len(tokens),
            layers={},
            states={},
            adapter=None,
            long_context=False,
            embeddings=None,
        )

    def embedding(self, table: Matrix) -> Any:
        if (load_rows := table.load_rows) is None:
            return super().embedding(table)
        return np.concatenate([load_rows(slice(token, token + 1)) for token in self._context.tokens])

    def _load(self, matrix: Matrix) -> Floats:
        return matrix.load()

    def _record(self, function: Callable[..., Floats], *inputs: Any) -> Any:
        return function(self._context, *inputs)
