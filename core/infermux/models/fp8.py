"""Checkpoints whose matrices are 8-bit floats, with a scale for each tensor, row or block."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint

# Both multiply the weights, despite the first one's name.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
# For runtimes that round activations or the KV cache to 8-bit floats, which loses accuracy and nothing else.
_OTHER_SCALES = (".activation_scale", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
_EVERY_ROW = slice(None)


def is_fp8(settings: Mapping[str, Any]) -> bool:
    if settings.get("quant_method") == "compressed-tensors":
        return settings.get("format") == "float-quantized" and not settings.get("transform_config")
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8")


class Fp8Checkpoint:
    """Gives each matrix times its scales, and hides the scales."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self.name = checkpoint.name
        self._scales = {
            name: name + ending
            for name in checkpoint.shapes
            for ending in _WEIGHT_SCALES
            if checkpoint.has_eight_bits(name) and name + ending in checkpoint
        }
        hidden = set(self._scales.values())
        self.shapes = {
            name: shape
            for name, shape in checkpoint.shapes.items()
            if name not in hidden and not name.endswith(_OTHER_SCALES)
        }
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        blocks = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        self._stated_block = next(filter(None, blocks), None)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if self._checkpoint.has_eight_bits(name) and name not in self._scales:
            raise ModelError(f"{self.name} holds {name} in FP8, but no scales for it.")
        self._checkpoint.require(name, shape, scaled=name in self._scales)
        if scales := self._scales.get(name):
            self._checkpoint.require(scales, self._checkpoint.shapes[scales])
            self._block(name)

    def read(self, name: str, rows: slice = _EVERY_ROW) -> Floats:
        values = self._checkpoint.read(name, rows)
        if name in self._scales:
            (height, width), (outputs, inputs) = self._block(name), self.shapes[name]
            scales = self._checkpoint.read(self._scales[name]).reshape(self._grid(name))
            values *= scales[np.arange(outputs)[rows] // height][:, np.arange(inputs) // width]
        return values

    def _grid(self, name: str) -> tuple[int, ...]:
        """The scales' rows and columns."""
        shape = self._checkpoint.shapes[self._scales[name]]
        return shape + (1,) * (2 - len(shape))

    def _block(self, name: str) -> tuple[int, ...]:
        """The rows and columns of weights that share a scale."""
        shape, grid = np.array(self.shapes[name]), np.array(self._grid(name))
        if len(shape) == len(grid) == 2 and grid.all():
            if self._stated_block and (np.ceil(shape / self._stated_block) == grid).all():
                return tuple(self._stated_block)
            if not (shape % grid).any():
                return tuple(shape // grid)
        raise ModelError(
            f"In {self.name}, scales of shape {grid.tolist()} do not fit {name}, {shape.tolist()}."
        )
