"""Finds the tensors that a graph names, and makes the arrays and matrices of its operations from them."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.model.family import LanguageModel
from infermux.contract.model.graph import Embed, Normalize, Project, Tensor
from infermux.contract.operations import BlockFormat, Blocks, Linear, Matrix, Norm, StoredBlocks
from infermux.contract.protocols import Floats
from infermux.models.spread_rounding import variances_before
from infermux.models.spreading import spread_weights

_BAND_VALUES = 1 << 20
_EVERY_ROW = slice(None)
_LAYERS = re.compile(r"(.+?\.)\d+\.")


class Tensors(Protocol):
    """A checkpoint in any file format, under transformers' names."""

    @property
    def name(self) -> str:
        """For messages."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse a tensor that is missing, or is not floats of this shape."""

    def read(self, name: str, rows: slice = ...) -> Floats:
        """A new array of finite float32 values."""


class BlockTensors(Protocol):
    """The same tensors as their file has quantised them."""

    def block_format(self, name: str) -> BlockFormat | None: ...

    def read_blocks(self, name: str, rows: slice) -> Blocks:
        """Of stacked experts, `rows` picks experts, and each gives a row for each of its outputs."""


class Weights:
    def __init__(self, model: LanguageModel, tensors: Tensors, blocks: BlockTensors | None = None) -> None:
        """Refuses a checkpoint that does not hold just what the graph calls for."""
        self._tensors, self._stored_as, self._blocks = tensors, model.stored_as, blocks
        operations = [value.operation for value in model.logits.history()]
        self._names = {tensor: self._find(tensor.name) for x in operations for tensor in x.tensors()}
        for head in operations:
            if isinstance(head, Project) and head.tied_to:
                self._tie(head.modules[0].weight, head.tied_to)
        for tensor, name in self._names.items():
            tensors.require(name, tensor.shape)
        self._refuse_unused(model.leftovers)

    def read(self, tensor: Tensor, rows: slice = _EVERY_ROW) -> Floats:
        return self._tensors.read(self._names[tensor], rows)

    def block_format(self, tensor: Tensor) -> BlockFormat | None:
        return self._blocks.block_format(self._names[tensor]) if self._blocks else None

    def read_blocks(self, tensor: Tensor, rows: slice) -> Blocks:
        """Of a tensor that has a `block_format`."""
        assert self._blocks
        return self._blocks.read_blocks(self._names[tensor], rows)

    def block_formats(self) -> set[BlockFormat]:
        return {form for tensor in self._names if (form := self.block_format(tensor))}

    def array(self, tensor: Tensor | None, size: int, if_none: float) -> Floats:
        return self.read(tensor) if tensor else np.full(size, if_none, np.float32)

    def norm(self, norm: Normalize, size: int) -> Norm:
        weight = (self.array(norm.weight, size, 1) + np.float32(norm.offset)) * np.float32(norm.gain)
        return Norm(weight=weight, epsilon=norm.epsilon)

    def table(self, embed: Embed) -> Matrix:
        def load() -> Floats:
            values = self._stacked([(embed.table, 1)])
            return spread_weights(values) if embed.is_spread else values

        name, (rows, width) = embed.table.name + ", spread" * embed.is_spread, embed.table.shape
        blocks = None if embed.is_spread else self._stacked_blocks([(embed.table, 1)])
        load_rows = None if embed.is_spread else partial(self.read, embed.table)
        return Matrix(
            name=name, shape=(rows, width), load=load, sensitive=True, blocks=blocks, load_rows=load_rows
        )

    def linear(self, project: Project) -> Linear:
        parts = [(module.weight, module.gain) for module in project.modules]
        norm = self.norm(project.reads_spread, project.shape[1]) if project.reads_spread else None

        def load() -> Floats:
            values = self._stacked(parts)
            if norm:
                values *= norm.weight
                values = spread_weights(values)
            return spread_weights(values.T).T if project.writes_spread else values

        name, bias = project.matrix_name, None
        if project.tied_to and self._names[project.modules[0].weight] == self._names[project.tied_to]:
            name = project.tied_to.name
        if any(module.biased for module in project.modules):
            bias = np.concatenate(
                [self.array(m.bias, m.outputs, 0) * np.float32(m.gain) for m in project.modules]
            )
            bias = spread_weights(bias[None])[0] if project.writes_spread else bias
        blocks = None if project.reads_spread or project.writes_spread else self._stacked_blocks(parts)
        weight = Matrix(
            name=name,
            shape=project.shape,
            load=load,
            sensitive=project.sensitive,
            blocks=blocks,
            input_variances=variances_before(norm.weight) if norm else None,
        )
        return Linear(weight=weight, bias=bias, lora_rank=project.lora_rank)

    def _stacked(self, parts: Sequence[tuple[Tensor, float]]) -> Floats:
        """Each times its gain. It is read in bands, so that memory holds little but the result."""
        values = np.empty((sum(tensor.shape[0] for tensor, _ in parts), parts[0][0].shape[1]), np.float32)
        rest = values
        for tensor, gain in parts:
            for rows in _bands(tensor):
                np.multiply(self.read(tensor, rows), np.float32(gain), out=rest[rows])
            rest = rest[tensor.shape[0] :]
        return values

    def _stacked_blocks(self, parts: Sequence[tuple[Tensor, float]]) -> StoredBlocks | None:
        """As `_stacked`, if the parts' formats differ in nothing but their bits."""
        forms = [form for tensor, _ in parts if (form := self.block_format(tensor))]
        layouts = {(form.group_size, form.has_offsets) for form in forms}
        if len(forms) < len(parts) or len(layouts) > 1:
            return None

        def load() -> Blocks:
            bands = [
                (self.read_blocks(tensor, rows), np.float32(gain))
                for tensor, gain in parts
                for rows in _bands(tensor)
            ]
            offsets = [band.offsets * gain for band, gain in bands if band.offsets is not None]
            return Blocks(
                codes=np.concatenate([band.codes for band, _ in bands]),
                scales=np.concatenate([band.scales * gain for band, gain in bands]),
                offsets=np.concatenate(offsets) if offsets else None,
            )

        return StoredBlocks(format=max(forms, key=lambda form: form.bits), load=load)

    def _find(self, name: str) -> str:
        without_head = name.removeprefix("model.")
        names = [*stored_names(name, self._stored_as), without_head]
        return next((name for name in names if name in self._tensors.shapes), names[0])

    def _tie(self, head: Tensor, table: Tensor) -> None:
        """As in transformers: either stands in for the other, and if both are stored, each is kept."""
        tensors, names = self._tensors, self._names
        if names[table] not in tensors.shapes and names[head] in tensors.shapes:
            names[table] = names[head]
        if names[head] in tensors.shapes:
            for tensor in (head, table):
                tensors.require(names[tensor], tensor.shape)
            pairs = ((tensors.read(names[head], x), tensors.read(names[table], x)) for x in _bands(table))
            if not all(np.array_equal(*pair) for pair in pairs):
                return
        names[head] = names[table]

    def _refuse_unused(self, leftovers: Collection[str]) -> None:
        """A layer with more tensors than its family knows is a variant that would run wrongly."""
        used = {*self._names.values(), *map(self._find, leftovers)}
        layers = tuple({match[1] for name in used if (match := _LAYERS.match(name))})
        for name in self._tensors.shapes:
            # Old checkpoints store their rope frequencies, which the config gives too.
            if name.startswith(layers) and name not in used and not name.endswith(".inv_freq"):
                raise ModelError(
                    f"{self._tensors.name} holds the tensor {name}, for which its config.json has no use."
                )


def stored_names(name: str, stored_as: Mapping[str, Sequence[str]]) -> list[str]:
    """What checkpoints and adapters may call the tensor or layer that a graph calls `name`."""
    names = [name]
    for part, others in stored_as.items():
        holders = [x for x in names if (part in x if part.startswith(".") else x.startswith(part))]
        names[:0] = [holder.replace(part, other, 1) for holder in holders for other in others]
    return names


def _bands(tensor: Tensor) -> Iterator[slice]:
    rows, step = tensor.shape[0], max(1, _BAND_VALUES // math.prod(tensor.shape[1:]))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
