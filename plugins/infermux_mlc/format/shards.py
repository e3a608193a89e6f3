"""MLC's weight files: raw shards, and an index of where each tensor lies.

TVM's own loader knows one name of the index, and keeps every model's tensors in one global table.
"""

import json
import math
from pathlib import Path
from typing import Any

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from infermux.plugin import ModelError

_INDEX_NAMES = ("tensor-cache.json", "ndarray-cache.json")
_SHARD_BYTES = 128 << 20
_REMEDY = "Download or convert the model again."


@attrs.frozen(kw_only=True)
class Record:
    """One tensor of a shard."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    #: What the shard holds it as, which may be narrower.
    stored_as: np.dtype[Any]

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored_as.itemsize

    def read(self) -> NDArray[Any]:
        return np.memmap(self.path, self.stored_as, "r", self.offset, self.shape)


def read_index(folder: Path) -> dict[str, Record]:
    """Each tensor by name, once every shard is known to be whole."""
    index = next((folder / name for name in _INDEX_NAMES if (folder / name).is_file()), None)
    if index is None:
        raise ModelError(f"{folder} has no {' or '.join(_INDEX_NAMES)}, which mlc needs. {_REMEDY}")
    try:
        shards = json.loads(index.read_bytes())["records"]
        return {name: record for shard in shards for name, record in _read_shard(folder, shard).items()}
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"mlc cannot read {index}: {error!r}. {_REMEDY}") from error


def _read_shard(folder: Path, shard: dict[str, Any]) -> dict[str, Record]:
    path = folder / shard["dataPath"]
    if path.parent != folder or not path.is_file():
        raise ModelError(
            f"The shard {shard['dataPath']} is missing from {folder}, and mlc needs it. {_REMEDY}"
        )
    if (size := path.stat().st_size) != shard["nbytes"]:
        raise ModelError(f"The shard {path} has {size} bytes, where mlc expects {shard['nbytes']}. {_REMEDY}")
    records = {}
    for entry in shard["records"]:
        # Records of other types carry this mark too, and mean nothing by it.
        is_narrowed = entry["format"] == "f32-to-bf16" and entry["dtype"] == "float32"
        records[entry["name"]] = record = Record(
            path=path,
            offset=entry["byteOffset"],
            shape=tuple(entry["shape"]),
            dtype=entry["dtype"],
            stored_as=np.dtype(ml_dtypes.bfloat16 if is_narrowed else entry["dtype"]),
        )
        if record.stored_bytes != entry["nbytes"] or not 0 <= record.offset <= size - record.stored_bytes:
            raise ValueError(f"{entry['name']} does not fit its place in {path.name}")
    return records


class ShardWriter:
    """Appends one tensor at a time, so that converting never holds the model in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[dict[str, Any]] = []

    def write(self, name: str, array: NDArray[Any]) -> None:
        if not self._shards or self._shards[-1]["nbytes"] + array.nbytes > _SHARD_BYTES:
            path = f"params_shard_{len(self._shards)}.bin"
            self._shards.append({"dataPath": path, "format": "raw-shard", "nbytes": 0, "records": []})
        shard = self._shards[-1]
        with (self._folder / shard["dataPath"]).open("ab") as file:
            file.write(np.ascontiguousarray(array).data)
        kind = {"name": name, "shape": array.shape, "dtype": array.dtype.name, "format": "raw"}
        shard["records"].append(kind | {"nbytes": array.nbytes, "byteOffset": shard["nbytes"]})
        shard["nbytes"] += array.nbytes

    def finish(self) -> None:
        index = {"metadata": {}, "records": self._shards}
        (self._folder / _INDEX_NAMES[0]).write_text(json.dumps(index), encoding="utf-8")
