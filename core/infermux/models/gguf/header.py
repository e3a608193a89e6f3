"""Reads the header of a GGUF file within bounds.

The `gguf` package's reader takes seconds on a large vocabulary, and believes any count that a file states.
"""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import attrs
import gguf
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ModelError, reraised_as
from infermux.models.gguf.naming import MAGIC, parts_of

T = TypeVar("T")

_MOST_BYTES = 64 << 20
_MOST_ENTRIES = 1 << 16  # Of keys, and of tensors.
_MOST_ITEMS = 1 << 22  # In all the arrays together. Gemma 4 has 1.3 million.
_MOST_AXES = 4
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TYPES = {int(kind): kind for kind in gguf.GGML_QUANT_SIZES}
_REMEDY = "Delete it and fetch it again."


@attrs.frozen(kw_only=True)
class StoredTensor:
    path: Path
    offset: int
    #: As NumPy has it, the fastest axis last.
    shape: tuple[int, ...]
    type_number: int

    @property
    def type(self) -> gguf.GGMLQuantizationType | None:
        """`None` if it is newer than the `gguf` package."""
        return _TYPES.get(self.type_number)

    @property
    def row_bytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[_TYPES[self.type_number]]
        return self.shape[-1] // values * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        data = np.empty((stop - start, self.row_bytes), np.uint8)
        # Not mapped: a mapping keeps what was read in memory, and crashes if the file is overwritten.
        with reraised_as(ModelError, f"Cannot read {self.path}"), self.path.open("rb") as file:
            file.seek(self.offset + start * self.row_bytes)
            if file.readinto(data.reshape(-1).data) != data.nbytes:
                raise OSError("it has become shorter since it was opened")
        return data


@attrs.frozen(kw_only=True)
class Header:
    path: Path
    #: Numbers, strings, and lists of either.
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise ModelError(f"{self.path} is damaged: its {key} is {value!r:.40}. {_REMEDY}")
        return value

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str) or ""


def read_header(path: Path) -> Header:
    """With the tensors of every part of a split model, whose first part `path` is."""
    first, parts = _read_part(path), parts_of(path)
    count = first.get("split.count", int) or 1
    if count != len(parts):
        raise ModelError(
            f"{path} is one of {count} part(s), but its name says {len(parts)}. The parts of a split model "
            "must keep their names, such as NAME-00001-of-00003.gguf."
        )
    tensors = dict(first.tensors)
    for number, part in enumerate(parts[1:], 1):
        if not part.exists():
            raise ModelError(f"{part} is missing. It is part {number + 1} of the {count} of this model.")
        header = _read_part(part)
        if header.get("split.no", int) != number or not tensors.keys().isdisjoint(header.tensors):
            raise ModelError(f"{part} is not part {number + 1} of {path.name}. {_REMEDY}")
        tensors |= header.tensors
    if count > 1 and first.get("split.tensors.count", int) not in (None, len(tensors)):
        raise ModelError(f"The parts of {path} are not all from one model. Fetch them again.")
    return attrs.evolve(first, tensors=tensors)


def _read_part(path: Path) -> Header:
    with reraised_as(ModelError, f"Cannot read {path}"), path.open("rb") as file:
        return parse_header(file, os.fstat(file.fileno()).st_size, path)


def parse_header(file: BinaryIO, size: int, path: Path) -> Header:
    reader = _Reader(file, size, path)
    if size < len(MAGIC) or reader.take(len(MAGIC)) != MAGIC:
        raise ModelError(f"{path} is not a GGUF file. If Git cloned it, run `git lfs pull`.")
    if (version := reader.number("I")) not in (2, 3):
        raise ModelError(f"{path} has GGUF version {version}. Little-endian versions 2 and 3 are read.")
    tensor_count, key_count = (reader.count(_MOST_ENTRIES, what) for what in ("tensors", "keys"))
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    entries = {reader.string(): reader.tensor_entry() for _ in range(tensor_count)}
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise reader.damaged("it has two keys or two tensors of one name")
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment is {alignment!r:.20}")

    start, tensors = file.tell() + -file.tell() % alignment, {}
    for name, (shape, type_number, offset) in entries.items():
        tensor = StoredTensor(path=path, offset=start + offset, shape=shape, type_number=type_number)
        if tensor.type is not None:
            if shape[-1] % gguf.GGML_QUANT_SIZES[tensor.type][0]:
                raise reader.damaged(f"the rows of {name!r:.80} are not whole blocks of {tensor.type.name}")
            reader.require_size(tensor.offset + tensor.rows * tensor.row_bytes)
        tensors[name] = tensor
    return Header(path=path, metadata=metadata, tensors=tensors)


class _Reader:
    def __init__(self, file: BinaryIO, size: int, path: Path) -> None:
        self._file, self._size, self._path = file, size, path
        self._position = self._items = 0
        self._end = min(size, _MOST_BYTES)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}. {_REMEDY}")

    def require_size(self, needed: int) -> None:
        if needed > self._size:
            raise ModelError(
                f"{self._path} is truncated or damaged: it has {self._size} bytes, and its header calls "
                f"for at least {needed}. {_REMEDY}"
            )

    def take(self, count: int) -> bytes:
        self._position += count
        if self._position > self._end:
            self.require_size(self._position)
            raise self.damaged(f"its header is over the limit of {_MOST_BYTES >> 20} MiB")
        if len(data := self._file.read(count)) < count:
            raise self.damaged("it has become shorter since it was opened")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int, what: str) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.damaged(f"its header counts {count} {what}, over the limit of {most}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="surrogateescape")

    def value(self) -> Any:
        if (kind := self.number("I")) == _STRING:
            return self.string()
        if kind != _ARRAY:
            value = self.number(code := self._code(kind))
            return float(str(np.float32(value))) if code == "f" else value  # 0.6, and not 0.6000000238.
        kind, count = self.number("I"), self.count(_MOST_ITEMS - self._items, "items in an array")
        self._items += count
        if kind == _STRING:
            self.require_size(self._position + 8 * count)
            return [self.string() for _ in range(count)]
        layout = f"<{count}{self._code(kind)}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, its type and its offset."""
        if (axes := self.number("I")) > _MOST_AXES:
            raise self.damaged(f"a tensor has {axes} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(axes)]))
        if 0 in shape:  # Its other axes would be bounded by nothing.
            raise self.damaged("a tensor is empty")
        return shape or (1,), self.number("I"), self.number("Q")

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"its header has a value of the unknown type {kind}")
        return _NUMBERS[kind]
