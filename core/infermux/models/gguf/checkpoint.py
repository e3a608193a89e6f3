"""A GGUF file's tensors under transformers' names and in its layout, a band of rows at a time."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import gguf
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ModelError
from infermux.contract.model.family import LanguageModel
from infermux.contract.model.graph import Tensor
from infermux.contract.operations import BlockFormat, Blocks
from infermux.contract.protocols import Floats
from infermux.models.gguf import blocks
from infermux.models.gguf.architectures import translate
from infermux.models.gguf.header import Header, read_header
from infermux.models.gguf.refusal import unconverted
from infermux.models.gguf.translation import ROPE_TENSORS, Place
from infermux.models.graph.weights import Weights

_EVERY_ROW = slice(None)


def read_weights(
    path: Path, model: LanguageModel, on_read: Callable[[int, int], object], *, with_blocks: bool
) -> Weights:
    wanted = {tensor: None for value in model.logits.history() for tensor in value.operation.tensors()}
    tensors = GgufCheckpoint(read_header(path), wanted, on_read)
    return Weights(attrs.evolve(model, stored_as={}), tensors, tensors if with_blocks else None)


class GgufCheckpoint:
    def __init__(
        self, header: Header, wanted: Iterable[Tensor], on_read: Callable[[int, int], object] | None = None
    ) -> None:
        """Holds those `wanted` that the file has. `on_read(done, total)` counts tensors."""
        self.name = str(header.path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored, self._on_read = header.tensors, on_read
        self._read: set[str] = set()
        self._places: dict[str, Place] = {}
        translation = translate(header)
        # Checked first, since a place takes memory for each row that the header claims.
        most = sum(math.prod(tensor.shape) for tensor in self._stored.values())
        for tensor in wanted:
            if math.prod(tensor.shape) > most:
                raise ModelError(f"{self.name} is damaged: its header calls for more weights than it holds.")
            self._places[tensor.name] = place = translation.place(tensor)
            if all(source in self._stored for source in place.sources):
                self.shapes[tensor.name] = tensor.shape
        used = {source for place in self._places.values() for source in place.sources}
        unused = (name for name in self._stored.keys() - used - ROPE_TENSORS if not translation.skips(name))
        if name := min(unused, default=None):
            raise unconverted(
                f"Cannot convert {self.name}: it holds the tensor {name!r:.80}, which infermux's "
                f"{header.architecture} does not have."
            )

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        place = self._places[name]
        for source in place.sources:
            if source not in self._stored:
                raise ModelError(f"{self.name} lacks the tensor {source}, which its header calls for.")
            found, wanted = self._stored[source].shape, place.stored_shape(shape)
            if [n for n in found if n != 1] != [n for n in wanted if n != 1]:
                raise ModelError(
                    f"{source} in {self.name} is {list(found)}, but its header calls for {list(wanted)}."
                )

    def read(self, name: str, rows: slice = _EVERY_ROW) -> Floats:
        place, shape = self._places[name], self._shape_in_file(name)
        if len(shape) == 1 or place.undo:
            return self._read_whole(name)[rows]
        pieces = self._pieces(name, rows)
        values = np.empty((sum(len(data) for _, data, _ in pieces), shape[-1]), np.float32)
        for where, data, kind in pieces:
            values[where] = blocks.to_floats(data, kind)
        values = values if place.columns is None else values[:, place.columns]
        values = self._finite(name, values).reshape(-1, *shape[1:])
        return values.swapaxes(-1, -2) if place.is_transposed else values

    def block_format(self, name: str) -> BlockFormat | None:
        place = self._places[name]
        kind, *others = {self._stored[source].type for source in place.sources}
        form = None if others or place.undo else blocks.format_of(kind)
        return form if form and place.moves_whole_groups(form.group_size) else None

    def read_blocks(self, name: str, rows: slice) -> Blocks:
        """The leading axes are flattened into rows. A transposed tensor's come as the file has them."""
        pieces = self._pieces(name, rows)
        kind, order = pieces[0][2], np.argsort(np.concatenate([where for where, _, _ in pieces]))
        data = np.concatenate([data for _, data, _ in pieces])[order]
        found = blocks.to_blocks(data, self._finite(name, blocks.to_floats(data, kind)), kind)
        if (columns := self._places[name].columns) is None:
            return found
        size = found.codes.shape[-1]
        groups = columns[::size] // size
        offsets = None if found.offsets is None else found.offsets[:, groups]
        return Blocks(codes=found.codes[:, groups], scales=found.scales[:, groups], offsets=offsets)

    def _shape_in_file(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name]
        return (*shape[:-2], shape[-1], shape[-2]) if self._places[name].is_transposed else shape

    def _read_whole(self, name: str) -> Floats:
        place, shape = self._places[name], self.shapes[name]
        values = np.concatenate([blocks.read_floats(self._stored[source]) for source in place.sources])
        with np.errstate(all="ignore"):
            values = (place.undo(values) if place.undo else values).reshape(-1, *shape[1:])
        self._count(name)
        return self._finite(name, values if place.rows is None else values[place.rows])

    def _pieces(
        self, name: str, rows: slice
    ) -> list[tuple[NDArray[np.intp], blocks.Bytes, gguf.GGMLQuantizationType]]:
        """For each source that has some of the rows: where they go, their bytes, and their type."""
        place, shape = self._places[name], self._shape_in_file(name)
        (start, stop, _), inner = rows.indices(shape[0]), math.prod(shape[1:-1])
        wanted = np.arange(start * inner, stop * inner)
        wanted = wanted if place.rows is None else place.rows[wanted]
        pieces = []
        for source in map(self._stored.__getitem__, place.sources):
            [where] = np.nonzero((wanted >= 0) & (wanted < source.rows))
            if len(where):
                first, last = int(wanted[where].min()), int(wanted[where].max())
                assert source.type is not None
                pieces.append((where, source.read_rows(first, last + 1)[wanted[where] - first], source.type))
            wanted = wanted - source.rows
        self._count(name)
        return pieces

    def _finite(self, name: str, values: Floats) -> Floats:
        if not np.isfinite([values.min(), values.max()]).all():
            raise ModelError(f"{self._places[name].sources[0]} in {self.name} holds NaN or infinite weights.")
        return values

    def _count(self, name: str) -> None:
        if self._on_read and name not in self._read:
            self._read.add(name)
            self._on_read(len(self._read), len(self.shapes))
