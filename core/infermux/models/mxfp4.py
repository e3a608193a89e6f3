"""gpt-oss's experts in MXFP4: 4-bit floats, with a power of two for each 32 of them."""

import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint

_BLOCKS, _SCALES = "_blocks", "_scales"
_BLOCK_SIZE, _EXPONENT_BIAS = 32, 127
_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_SIZES, -_SIZES])
# By byte. The first of its two values is in the low half.
_PAIRS = np.stack([np.tile(_VALUES, 16), np.repeat(_VALUES, 16)], axis=1)
_EVERY_ROW = slice(None)


class Mxfp4Checkpoint:
    """Gives the floats `[experts, inputs, outputs]` that an unquantised checkpoint would hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.name = checkpoint, checkpoint.name
        self._packed = {name.removesuffix(_BLOCKS) for name in checkpoint.shapes if name.endswith(_BLOCKS)}
        hidden = {name + ending for name in self._packed for ending in (_BLOCKS, _SCALES)}
        self.shapes = {name: shape for name, shape in checkpoint.shapes.items() if name not in hidden}
        self.shapes |= dict.fromkeys(self._packed, ())  # Known once `require` has checked both parts.

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._packed:
            self._checkpoint.require(name, shape)
            return
        groups = (shape[0], shape[-1], -(-shape[1] // _BLOCK_SIZE))
        for part, wanted in ((name + _BLOCKS, (*groups, _BLOCK_SIZE // 2)), (name + _SCALES, groups)):
            if not self._checkpoint.has_bytes(part, wanted) or shape[1] % _BLOCK_SIZE:
                raise ModelError(f"{self.name} lacks {part} as bytes {list(wanted)}, which MXFP4 calls for.")
        self.shapes[name] = shape

    def read(self, name: str, rows: slice = _EVERY_ROW) -> Floats:
        if name not in self._packed:
            return self._checkpoint.read(name, rows)
        blocks, scales = (self._checkpoint.read_stored(name + ending, rows) for ending in (_BLOCKS, _SCALES))
        exponents = scales.astype(np.int32)[..., None, None] - _EXPONENT_BIAS
        with np.errstate(over="ignore"):
            values: Floats = np.ldexp(_PAIRS[blocks], exponents).reshape(*scales.shape[:2], -1)
        if not np.isfinite(values).all():
            raise ModelError(f"{name} in {self.name} holds NaN or infinite weights.")
        return values.swapaxes(1, 2)
