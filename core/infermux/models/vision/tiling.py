"""Cuts a picture into square tiles, with the sizes and roundings of transformers' Idefics3 processor."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import attrs
import numpy as np

from infermux.contract.errors import UnsupportedFeatureError, reraised_as
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture

_LONGEST_EDGE = 4096
_LANCZOS = 1
_positive = attrs.validators.and_(attrs.validators.instance_of(int), attrs.validators.gt(0))


@attrs.frozen(kw_only=True)
class Tiling:
    """Sizes are in pixels, and pairs of them are `(width, height)`."""

    tile: int = attrs.field(validator=_positive)
    #: Every picture is first scaled, up or down, to this.
    longest_edge: int = attrs.field(validator=[_positive, attrs.validators.le(_LONGEST_EDGE)])
    splits: bool
    #: One of Pillow's filters.
    resample: int = attrs.field(validator=attrs.validators.in_(range(6)))
    #: `[3, 256]`: what the encoder is given for each level of each channel.
    levels: Floats = attrs.field(eq=False, repr=False)

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """From `preprocessor_config.json`."""
        if not config.get("do_resize", True):
            raise ValueError("do_resize=false is not supported")
        factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        levels = np.tile((np.arange(256) * factor).astype(np.float32), (3, 1))
        if config.get("do_normalize", True):
            levels -= np.array(config.get("image_mean", 0.5), np.float32).reshape(-1, 1)
            levels /= np.array(config.get("image_std", 0.5), np.float32).reshape(-1, 1)
        return cls(
            tile=config["max_image_size"]["longest_edge"],
            longest_edge=config["size"]["longest_edge"],
            splits=config.get("do_image_splitting", True),
            resample=config.get("resample", _LANCZOS),
            levels=levels,
        )

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The columns and rows of tiles that come before the overview: none, if one tile holds it all."""
        width, height = self._scaled(picture)
        if not self.splits or max(width, height) <= self.tile:
            return 0, 0
        long = math.ceil(max(width, height) / self.tile)
        short = max(1, math.ceil(_shorter_side(width, height, long * self.tile) / self.tile))
        return (long, short) if width >= height else (short, long)

    def tiles(self, picture: Picture) -> Iterator[Floats]:
        """Each `[1, 3, tile, tile]`: the grid row by row, and then the overview."""
        with reraised_as(UnsupportedFeatureError, "Pictures need the media extra, or: pip install pillow"):
            from PIL import Image

        tile, (columns, rows) = self.tile, self.grid(picture)
        image = Image.fromarray(picture.pixels).resize(self._scaled(picture), self.resample)
        if rows:
            image = image.resize((columns * tile, rows * tile), self.resample)
        for row, column in np.ndindex(rows, columns):
            yield self._normalized(
                image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
            )
        yield self._normalized(image.resize((tile, tile), self.resample))

    def _scaled(self, picture: Picture) -> tuple[int, int]:
        height, width, _ = picture.pixels.shape
        short = _shorter_side(width, height, self.longest_edge)
        short = max(1, short + short % 2)
        return (self.longest_edge, short) if width >= height else (short, self.longest_edge)

    def _normalized(self, image: object) -> Floats:
        pixels = np.asarray(image)
        return np.stack([self.levels[channel][pixels[..., channel]] for channel in range(3)])[np.newaxis]


def _shorter_side(width: int, height: int, longer: int) -> int:
    ratio = width / height
    return int(longer / ratio if width >= height else longer * ratio)
