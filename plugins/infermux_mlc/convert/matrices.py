"""Chooses how each matrix is stored, and writes it out."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Floats, Matrix
from infermux_mlc.convert.panels import pack_blocks, pack_floats, round_to_blocks
from infermux_mlc.convert.parts import pack
from infermux_mlc.convert.spreading import pack_spread
from infermux_mlc.format.panels import GROUP, PANEL, Kind
from infermux_mlc.format.program import Format, Layout, Packing

Write = Callable[[str, NDArray[Any]], None]
_TABLE_ROWS = 16 * PANEL
# From this width on, calibration leaves a layer's matrix exact enough at 4 bits, even a sensitive one.
_WIDE = 2048


class Matrices:
    """Without `in_panels`, a CPU's matrices are stored as the first release's libraries take them."""

    def __init__(
        self, weights: Format, layout: Layout, write: Write, *, in_panels: bool, vocab_size: int = 0
    ) -> None:
        self._weights, self._layout, self._write, self._in_panels = weights, layout, write, in_panels
        self._vocab_size = vocab_size
        self._packings: dict[str, Packing] = {}

    def add(self, matrix: Matrix, name: str | None = None) -> Packing:
        """Tied matrices are written once."""
        name = name or matrix.name
        if name not in self._packings:
            weights: Format = (
                "int8" if self._weights == "int4" and self._needs_8_bits(matrix) else self._weights
            )
            kind = _kind(matrix, weights) if self._in_panels else None
            packing = Packing(outputs=matrix.shape[0], inputs=matrix.shape[1], format=weights, kind=kind)
            for part, array in self._packed(matrix, packing).items():
                self._write(f"{name}.{part}", array)
            self._packings[name] = packing
        return self._packings[name]

    def _needs_8_bits(self, matrix: Matrix) -> bool:
        is_calibrated = self._in_panels and matrix.sample_inputs and matrix.shape[0] != self._vocab_size
        return matrix.sensitive and not (is_calibrated and min(matrix.shape) >= _WIDE)

    def _packed(self, matrix: Matrix, packing: Packing) -> dict[str, NDArray[Any]]:
        if packing.kind is None:
            arrays = pack(matrix.load(), packing, self._layout)
            return {part.name: x for part, x in zip(packing.parts(self._layout), arrays, strict=True)}
        panels = packing.panels
        if not panels.is_quantised:
            return {"panels": pack_floats(matrix.load(), panels)}
        if panels.is_spread and matrix.load_rows:
            table, rows = np.empty(panels.shape(*matrix.shape), np.uint8), matrix.shape[0]
            for start in range(0, rows, _TABLE_ROWS):
                band, factors = pack_spread(
                    matrix.load_rows(slice(start, min(start + _TABLE_ROWS, rows))), panels
                )
                table[start // PANEL :][: len(band)] = band
            return {"panels": table, "factors": factors}
        if panels.is_spread:
            inputs = self._sample(matrix)
            packed, factors = pack_spread(matrix.load(), panels, inputs)
            return {"panels": packed, "factors": factors}
        blocks = matrix.blocks.load() if matrix.blocks else round_to_blocks(matrix.load())
        return {"panels": pack_blocks(blocks, panels)}

    def _sample(self, matrix: Matrix) -> Floats | None:
        """One run of the model serves all matrices. A quantised file is not worth dequantising twice."""
        sample = matrix.sample_inputs if self._weights == "int4" else matrix.brief_inputs
        return sample() if sample and not matrix.blocks else None


def _kind(matrix: Matrix, weights: Format) -> Kind:
    if weights == "float32" or weights == "float16":
        return weights
    if matrix.blocks:
        stored = matrix.blocks.format
        if stored.group_size % GROUP or stored.bits > 8:
            return "spread8"
        if stored.has_offsets:
            return "offset4" if stored.bits <= 4 else "offset8"
        return "blocks4" if stored.bits <= 4 else "blocks8"
    if weights == "int8":
        return "spread8"
    # At 4 bits, spreading only pays once the inputs' outliers are known.
    return "spread4" if matrix.sample_inputs else "offset4"
