"""The result of `paint`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import numpy as np

from infermux.contract.errors import InputError, reraised_as
from infermux.contract.files import require_output_file
from infermux.contract.protocols import Floats
from infermux.media import require_library
from infermux.media.images import encode_picture, read_picture
from infermux.pipelines.diffusion.metrics import ImageGenerationPerfMetrics

if TYPE_CHECKING:
    from PIL.Image import Image


@attrs.frozen(kw_only=True, eq=False)
class Painting:
    """A generated picture, with the seed that repeats it."""

    #: `[height, width, 3]`: RGB from 0 to 1, not yet rounded to 8 bits.
    pixels: Floats = attrs.field(repr=False)
    seed: int
    metrics: ImageGenerationPerfMetrics

    @property
    def image(self) -> "Image":
        image: Image = require_library("PIL.Image").fromarray(np.rint(self.pixels * 255).astype(np.uint8))
        return image

    def encode(self) -> bytes:
        """A PNG file."""
        return encode_picture(read_picture(self.image))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG file. `image.save` writes other formats."""
        file = require_png_path(path)
        with reraised_as(InputError, f"Cannot write {file}"):
            file.write_bytes(self.encode())


def require_png_path(path: str | os.PathLike[str]) -> Path:
    file = Path(path)
    if file.suffix.lower() != ".png":
        raise InputError(f"Cannot write {file}: pictures are saved as PNG, so end the name with .png.")
    require_output_file(file)
    return file
