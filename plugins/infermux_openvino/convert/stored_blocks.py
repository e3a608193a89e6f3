"""Matrices with the codes and scales that their file has, where OpenVINO's kernels are fast with them."""

from typing import NamedTuple

import numpy as np

from infermux.plugin import BlockFormat, Matrix, StoredBlocks, pack_nibbles
from infermux_openvino.runtime import ops, ov

#: Where a model's `rt_info` says that it has such matrices.
HAS_STORED_BLOCKS = ["infermux", "has_stored_blocks"]
BLOCK_SIZE = 32


class _Nodes(NamedTuple):
    weights: ov.Node
    #: `[rows, groups]`
    offsets: ov.Node | None


class BlockStore:
    """Each method gives `None` for a matrix that must be rounded again."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._made: dict[str, _Nodes | None] = {}

    @property
    def is_used(self) -> bool:
        return any(self._made.values())

    def look_up(self, table: Matrix, ids: ov.Node) -> ov.Output | None:
        nodes = self._nodes(table, is_table=True)
        return ops.gather(nodes.weights, ids, 0).output(0) if nodes else None

    def multiply(self, x: ov.Output, matrix: Matrix) -> ov.Node | None:
        if (nodes := self._nodes(matrix, is_table=False)) is None:
            return None
        product = ops.matmul(x, nodes.weights, False, True)
        if nodes.offsets is None:
            return product
        # As zero points they would be floats, which integer kernels lack. An offset meets its block's sum.
        groups = ops.reshape(x, [0, 0, matrix.shape[1] // BLOCK_SIZE, BLOCK_SIZE], special_zero=True)
        return ops.add(product, ops.matmul(ops.reduce_sum(groups, 3), nodes.offsets, False, True))

    def _nodes(self, matrix: Matrix, *, is_table: bool) -> _Nodes | None:
        if matrix.name not in self._made:
            stored = matrix.blocks if self._enabled else None
            self._made[matrix.name] = _make(stored) if stored and _keeps(stored.format, is_table) else None
        return self._made[matrix.name]


def _keeps(form: BlockFormat, is_table: bool) -> bool:
    """Smaller blocks, or offsets beside 8 bits, would take more bytes and more time than int8."""
    return form.group_size == BLOCK_SIZE and not (form.has_offsets and (form.bits > 4 or is_table))


def _make(stored: StoredBlocks) -> _Nodes:
    blocks = stored.load()
    if stored.format.bits > 4:
        codes = ov.op.Constant(blocks.codes, shared_memory=True)
    else:
        nibbles = ov.Tensor(ov.Type.i4, ov.Shape(blocks.codes.shape))
        nibbles.data.view(np.uint8)[:] = pack_nibbles(blocks.codes.reshape(-1) & 15)
        codes = ov.op.Constant(nibbles, shared_memory=True)
    groups = ops.multiply(ops.convert(codes, ov.Type.f32), ops.constant(blocks.scales[..., None]))
    return _Nodes(
        weights=ops.reshape(groups, [len(blocks.codes), blocks.codes[0].size], special_zero=False),
        offsets=None if blocks.offsets is None else ops.constant(blocks.offsets),
    )
