"""Reads a safetensors checkpoint one tensor at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - Teaches NumPy bfloat16.
import numpy as np
import safetensors

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import read_json
from infermux.contract.operations import Matrix
from infermux.contract.protocols import Floats

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


class Checkpoint:
    def __init__(self, main: Path, on_read: Callable[[int, int], object]) -> None:
        """`on_read(done, total)` counts tensors."""
        self._main = main
        self._on_read = on_read
        self._read: set[str] = set()
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in _shards(main):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - Not a dict.
                    tensor = file.get_slice(name)
                    self._tensors[name] = (path, tuple(tensor.get_shape()), tensor.get_dtype())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, size: int) -> Floats:
        self._require(name, (size,))
        return self._stacked([name])

    def matrix(self, parts: Sequence[tuple[str, int]], inputs: int, *, sensitive: bool = False) -> Matrix:
        """The tensors of these `(name, outputs)` as one matrix, so that one product does for all."""
        for name, outputs in parts:
            self._require(name, (outputs, inputs))
        names = [name for name, _ in parts]
        return Matrix(
            name="+".join(names),
            shape=(sum(outputs for _, outputs in parts), inputs),
            load=lambda: self._stacked(names),
            sensitive=sensitive,
        )

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise ModelError(f"{self._main} lacks the tensor {name}, which its config.json calls for.")
        _, found, data_type = self._tensors[name]
        if found != shape or data_type not in _FLOAT_TYPES:
            raise ModelError(
                f"{name} in {self._main} is {data_type} {list(found)}, but its config.json calls for "
                f"floats {list(shape)}."
            )

    def _stacked(self, names: Sequence[str]) -> Floats:
        parts = []
        for name in names:
            # Opened each time: a mapping that stayed open would keep all that was read in memory.
            with _opened(self._tensors[name][0]) as file:
                parts.append(file.get_tensor(name))
        values: Floats = np.concatenate(parts, dtype=np.float32, casting="unsafe")
        if not np.isfinite([values.min(), values.max()]).all():
            raise ModelError(f"{' or '.join(names)} in {self._main} holds NaN or infinite weights.")
        self._read.update(names)
        self._on_read(len(self._read), len(self._tensors))
        return values


def _shards(main: Path) -> list[Path]:
    if main.suffix != ".json":
        return [main]
    with reraised_as(ModelError, f"{main} is not an index of shards"):
        return [main.with_name(name) for name in sorted(set(read_json(main)["weight_map"].values()))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    message = f"{path.resolve()} is missing, truncated or not safetensors; delete it and fetch it again"
    with reraised_as(ModelError, message), safetensors.safe_open(path, framework="numpy") as file:
        yield file
