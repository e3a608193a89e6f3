"""Reads a safetensors checkpoint, a part of a tensor at a time."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ModelError, describe, reraised_as
from infermux.contract.files import read_json
from infermux.contract.protocols import Floats

_PLAIN_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16"}
_NUMPY_TYPES = _PLAIN_TYPES | {"U8": "uint8"}
_EIGHT_BIT_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_FLOAT_TYPES = _PLAIN_TYPES | _EIGHT_BIT_TYPES | {"BF16": "bfloat16"}
_EVERY_ROW = slice(None)


class _Stored(NamedTuple):
    path: Path
    offset: int
    data_type: str


class Checkpoint:
    def __init__(
        self, main: Path, on_read: Callable[[int, int], object] | None = None, *, config: str = "config.json"
    ) -> None:
        """`on_read(done, total)` counts tensors. `config` names the file that says what they should be."""
        self.name = str(main)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._on_read = on_read
        self._config = config
        self._read: set[str] = set()
        self._stored: dict[str, _Stored] = {}
        for path in _shards(main):
            start, entries = _read_header(path)
            for name, entry in entries.items():
                self.shapes[name] = tuple(entry["shape"])
                self._stored[name] = _Stored(path, start + entry["data_offsets"][0], entry["dtype"])

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def has_eight_bits(self, name: str) -> bool:
        return name in self and self._stored[name].data_type in _EIGHT_BIT_TYPES

    def has_bytes(self, name: str, shape: tuple[int, ...]) -> bool:
        return self.shapes.get(name) == shape and self._stored[name].data_type == "U8"

    def tensor(self, name: str, shape: tuple[int, ...]) -> Floats:
        self.require(name, shape)
        return self.read(name)

    def require(self, name: str, shape: tuple[int, ...], *, scaled: bool = False) -> None:
        """8-bit floats pass only where the caller has their scales."""
        if name not in self._stored:
            raise ModelError(f"{self.name} lacks the tensor {name}, which its {self._config} calls for.")
        found, data_type = self.shapes[name], self._stored[name].data_type
        if found != shape or data_type not in _FLOAT_TYPES or self.has_eight_bits(name) != scaled:
            raise ModelError(
                f"{name} in {self.name} is {data_type} {list(found)}, but its {self._config} calls for "
                f"floats {list(shape)}."
            )

    def read(self, name: str, rows: slice = _EVERY_ROW) -> Floats:
        values: Floats = self.read_stored(name, rows).astype(np.float32, copy=False)
        if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            raise ModelError(f"{name} in {self.name} holds NaN or infinite weights.")
        return values

    def read_stored(self, name: str, rows: slice) -> NDArray[Any]:
        (path, offset, data_type), (count, *rest) = self._stored[name], self.shapes[name] or (1,)
        if data_type not in _NUMPY_TYPES:
            import ml_dtypes  # noqa: F401 - Teaches NumPy the other types, which takes most of a second.
        start, stop, _ = rows.indices(count)
        stored = np.empty((stop - start, *rest), (_FLOAT_TYPES | _NUMPY_TYPES)[data_type])
        # Not mapped: a mapping keeps what was read in memory, and crashes if the file is overwritten.
        with reraised_as(ModelError, f"Cannot read {path}"), path.open("rb") as file:
            file.seek(offset + start * math.prod(rest) * stored.itemsize)
            if file.readinto(stored.reshape(-1).view(np.uint8).data) != stored.nbytes:
                raise OSError("it has become shorter since it was opened")
        if self._on_read and name not in self._read:
            self._read.add(name)
            self._on_read(len(self._read), len(self._stored))
        return stored


def _shards(main: Path) -> list[Path]:
    if main.suffix != ".json":
        return [main]
    with reraised_as(ModelError, f"{main} is not an index of shards"):
        return [main.with_name(name) for name in sorted(set(read_json(main)["weight_map"].values()))]


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry."""
    import safetensors  # Imported late: a model that is already converted starts without it.

    try:
        # The library checks the header, but gives neither offsets nor 8-bit floats.
        # It also calls a file missing whenever it cannot be opened, so that comes second.
        with path.open("rb") as file, safetensors.safe_open(path, framework="numpy") as checked:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return file.tell(), {name: entries[name] for name in checked.keys()}  # noqa: SIM118 - Not a dict.
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise ModelError(
            f"{path.resolve()} is missing, truncated or not safetensors; delete it and fetch it again."
        ) from error
    except MemoryError as error:
        raise ModelError(f"There is not enough memory to read {path}. Close other programs.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {describe(error)}") from error
