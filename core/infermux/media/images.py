"""Reads images as a person sees them: upright, in sRGB, and on white where they are transparent."""

from __future__ import annotations

import hashlib
import io
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import InputError, reraised_as
from infermux.contract.vision import Picture
from infermux.media import png_chunks, require_library

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "os.PathLike[str] | bytes | Image | NDArray[Any] | Picture"

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768
# Pillow knows more, but some of those start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_LARGEST_PNG_BYTES = 9 * MAX_PIXELS
_ORIENTATION_TAG = 0x0112
_TURNS = dict(
    enumerate(
        [
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ],
        2,
    )
)
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side. Scale it down first."


def read_picture(source: ImageSource) -> Picture:
    """The image in a file, a file's bytes, a PIL image or an array. Of an animation, the first frame."""
    if isinstance(source, Picture):
        return source
    pillow = require_library("PIL.Image")
    if isinstance(source, os.PathLike):
        with reraised_as(InputError, f"Cannot read the image {source}"), Path(source).open("rb") as file:
            return _decode(file, f"The image {source}")
    if isinstance(source, bytes | bytearray):
        return _decode(io.BytesIO(source), "The image")
    if isinstance(source, np.ndarray):
        source = pillow.fromarray(_eight_bit(source))
    if not isinstance(source, pillow.Image):
        raise InputError(
            f"An image is a pathlib.Path, a file's bytes, a PIL image or an array, not {source!r:.60}."
        )
    return _as_seen(source, "The image")


def encode_picture(picture: Picture) -> bytes:
    """A PNG file, from which `read_picture` gives an equal picture."""
    file = io.BytesIO()
    require_library("PIL.Image").fromarray(picture.pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _decode(file: BinaryIO, name: str) -> Picture:
    if not (start := file.read(len(png_chunks.SIGNATURE))):
        raise InputError(f"{name} is empty.")
    try:
        return _as_seen(_opened(file, name), name)
    except InputError:
        file.seek(0)
        if start != png_chunks.SIGNATURE:
            raise
        mended = png_chunks.without_metadata(file.read(_LARGEST_PNG_BYTES))
    return _as_seen(_opened(io.BytesIO(mended), name), name)


def _opened(file: BinaryIO, name: str) -> Image:
    pillow = require_library("PIL.Image")
    file.seek(0)
    pillow.init()
    formats = [known for known in _FORMATS if known in pillow.OPEN]
    with reraised_as(InputError, f"{name} is truncated or damaged"):
        try:
            with warnings.catch_warnings(action="ignore"):
                image: Image = pillow.open(file, formats=formats)
        except pillow.DecompressionBombError:
            raise InputError(f"{name} is too large: {_TOO_LARGE}") from None
        except pillow.UnidentifiedImageError:
            raise InputError(
                f"{name} is damaged, or in none of these formats: {', '.join(formats)}. Convert it to one."
            ) from None
    return image


def _as_seen(image: Image, name: str) -> Picture:
    _check_size(*image.size, name)  # From the header, before anything is decoded.
    with reraised_as(InputError, f"{name} is truncated or damaged"):
        image.load()  # First, since this turns a TIFF upright.
        pixels = np.asarray(_in_rgb(_upright(image)))
    pixels.flags.writeable = False
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return Picture(pixels=pixels, digest=digest.hexdigest())


def _upright(image: Image) -> Image:
    """Not Pillow's `exif_transpose`, which fails on any damaged tag. A viewer reads only this one."""
    turn = None
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return image.transpose(require_library("PIL.Image").Transpose[turn]) if turn else image


def _check_size(width: int, height: int, name: str) -> None:
    if not width or not height:
        raise InputError(f"{name} is empty: it has {width} × {height} pixels.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"{name} has {width} × {height} pixels, but {_TOO_LARGE}")


def _in_rgb(image: Image) -> Image:
    pillow = require_library("PIL.Image")
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        image = pillow.fromarray(_deep_grey(image))
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    image = image.convert("LA" if image.mode == "La" else "RGBA")
    page: Image = pillow.new("RGB", image.size, "white")
    page.paste(_in_srgb(image.convert("RGB"), profile), mask=image.getchannel("A"))
    return page


def _in_srgb(image: Image, profile: bytes | None) -> Image:
    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    if profile:
        colours = require_library("PIL.ImageCms")
        with suppress(OSError, colours.PyCMSError):  # Viewers, too, ignore a profile that does not fit.
            own = colours.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in colours.getProfileDescription(own):
                image = colours.profileToProfile(image, own, colours.createProfile("sRGB"), outputMode="RGB")
    return image.convert("RGB")


def _deep_grey(image: Image) -> NDArray[np.uint8]:
    """Grey and alpha at 8 bits, from 16-bit or floating-point grey."""
    values = np.asarray(image)
    white = 65535 if image.mode.startswith("I;") else 1 if image.mode == "F" else 255
    if (brightest := np.nanmax(values)) > white:  # The modes I and F state no range.
        white = 255 if brightest <= 255 else max(65535, brightest)
    grey = np.rint(np.nan_to_num(values * np.float32(255 / white)).clip(0, 255))
    opaque = values != image.info.get("transparency")
    return np.stack([grey.astype(np.uint8), opaque * np.uint8(255)], axis=-1)


def _eight_bit(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (2, 3, 4)):
        raise InputError(
            f"An image's array has the shape [height, width] or [height, width, 1 to 4 channels], not "
            f"{list(array.shape)}. If its channels come first, transpose it."
        )
    _check_size(array.shape[1], array.shape[0], "The image")
    if array.dtype == np.uint8:
        return array
    white = 65535 if array.dtype.str[1:] == "u2" else 255 if array.dtype.kind in "iu" else 1
    if array.dtype.kind not in "biuf" or not (array.min() >= 0 and array.max() <= white):
        raise InputError(
            "An image's array holds integers from 0 to 255 (to 65,535 as uint16) or floats from 0 to 1. "
            f"This one, of {array.dtype}, has other values: scale it."
        )
    scaled: NDArray[np.uint8] = np.rint(array * np.float32(255 / white)).astype(np.uint8)
    return scaled
