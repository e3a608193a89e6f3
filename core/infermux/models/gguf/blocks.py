"""GGUF's block types as integer codes with scales. Only the scales are unpacked here."""

from collections.abc import Callable

import attrs
import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from infermux.contract.operations import BlockFormat, Blocks
from infermux.contract.protocols import Floats
from infermux.models.gguf.header import StoredTensor

Bytes = NDArray[np.uint8]


@attrs.frozen
class _BlockType:
    format: BlockFormat
    #: From `[blocks, bytes]` to each group's scale, and to the value of its lowest code if that is stored.
    scales: Callable[[Bytes], tuple[Floats, Floats | None]]


def _half(blocks: Bytes, start: int) -> Floats:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _leading_scale(blocks: Bytes) -> tuple[Floats, None]:
    return _half(blocks, 0), None


def _scale_and_lowest(blocks: Bytes) -> tuple[Floats, Floats]:
    return _half(blocks, 0), _half(blocks, 2)


def _k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    scales, lowest = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * lowest


def _q6_k_scales(blocks: Bytes) -> tuple[Floats, None]:
    return _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs_scales(blocks: Bytes) -> tuple[Floats, None]:
    groups = np.arange(8, dtype=np.uint32)
    high = (blocks[:, 2:4].view("<u2") >> 2 * groups) & 3
    low = (blocks[:, 4:8].view("<u4") >> 4 * groups) & 15
    return _half(blocks, 0) * ((high << 4 | low).astype(np.float32) - 32), None


def _mxfp4_scales(blocks: Bytes) -> tuple[Floats, None]:
    return gguf.quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]), None


def _in_32(bits: int, *, has_offsets: bool = False) -> BlockFormat:
    return BlockFormat(bits=bits, group_size=32, has_offsets=has_offsets)


_BLOCK_TYPES = {
    Type.Q8_0: _BlockType(_in_32(8), _leading_scale),
    Type.Q5_0: _BlockType(_in_32(5), _leading_scale),
    Type.Q4_0: _BlockType(_in_32(4), _leading_scale),
    Type.Q5_1: _BlockType(_in_32(5, has_offsets=True), _scale_and_lowest),
    Type.Q4_1: _BlockType(_in_32(4, has_offsets=True), _scale_and_lowest),
    Type.Q6_K: _BlockType(BlockFormat(bits=6, group_size=16), _q6_k_scales),
    Type.Q5_K: _BlockType(_in_32(5, has_offsets=True), _k_scales),
    Type.Q4_K: _BlockType(_in_32(4, has_offsets=True), _k_scales),
    # Their four bits choose from a table of integers, which become the codes.
    Type.IQ4_NL: _BlockType(_in_32(8), _leading_scale),
    Type.IQ4_XS: _BlockType(_in_32(8), _iq4_xs_scales),
    Type.MXFP4: _BlockType(_in_32(5), _mxfp4_scales),
}


def is_readable(kind: Type | None) -> bool:
    """`gguf` has a class for each quantised type that it reads."""
    return kind is not None and (kind in (Type.F32, Type.F16) or hasattr(gguf.quants, kind.name))


def format_of(kind: Type | None) -> BlockFormat | None:
    return _BLOCK_TYPES[kind].format if kind in _BLOCK_TYPES else None


def to_floats(rows: Bytes, kind: Type) -> Floats:
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        return gguf.dequantize(rows, kind)


def read_floats(tensor: StoredTensor) -> Floats:
    """All of it, as one row."""
    assert tensor.type is not None
    return to_floats(tensor.read_rows(0, tensor.rows), tensor.type).reshape(-1)


def to_blocks(rows: Bytes, values: Floats, kind: Type) -> Blocks:
    """`values` are those of `to_floats`."""
    form, block_bytes = _BLOCK_TYPES[kind].format, gguf.GGML_QUANT_SIZES[kind][1]
    scales, lowest = _BLOCK_TYPES[kind].scales(rows.reshape(-1, block_bytes))
    scales, middle = scales.reshape(len(rows), -1), 1 << form.bits - 1
    groups, offsets = values.reshape(*scales.shape, form.group_size), None
    if lowest is not None:
        offsets = lowest.reshape(scales.shape) + np.float32(middle) * scales
        groups = groups - offsets[..., None]
    steps = groups / np.where(scales == 0, np.float32(1), scales)[..., None]
    codes = np.clip(np.rint(steps, out=steps), -middle, middle - 1, out=steps).astype(np.int8)
    return Blocks(codes=codes, scales=scales, offsets=offsets)
