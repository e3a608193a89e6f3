"""Reads a recording as blocks of mono samples at one rate, so that its length costs no memory."""

import io
import numbers
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infermux.contract.errors import InputError, reraised_as
from infermux.contract.protocols import Floats
from infermux.media import require_library
from infermux.media.audio_files import open_sound

#: A file, by its path, its bytes or open; or samples, as `[frames]` or `[frames, channels]`.
Audio: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | ArrayLike

MOST_HOURS = 24
_RATES = range(1_000, 768_001)
_MOST_CHANNELS = 256
_BLOCK_SAMPLES = 1 << 16
# Full scale is 1. This lets through samples on a 32-bit integer's scale, and keeps their squares finite.
_LOUDEST = 2.0**32
_OPPOSED_CORRELATION = -0.5


@contextmanager
def open_audio(audio: Audio, rate: int, *, sample_rate: int | None = None) -> Iterator[Iterator[Floats]]:
    """The recording at `rate`. Samples are at `sample_rate`, or else at `rate` already."""
    with ExitStack() as stack:
        if isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read"):
            if sample_rate is not None:
                raise InputError("sample_rate is for samples: a file states its own. Leave it out.")
            file, name = _open_file(audio, stack)
            sound = stack.enter_context(open_sound(file, name))
            sample_rate, frames, blocks = sound.rate, round(sound.seconds * sound.rate), sound.blocks
        else:
            samples, name = _as_samples(audio), "The recording"
            sample_rate = rate if sample_rate is None else sample_rate
            frames, blocks = len(samples), _sample_blocks(samples)
        if not isinstance(sample_rate, numbers.Real) or sample_rate not in _RATES:
            raise InputError(
                f"{name} has the sample rate {sample_rate!r}, but it must be a whole number from "
                f"{_RATES[0]:,} to {_RATES[-1]:,} Hz."
            )
        hertz = round(float(sample_rate))
        _require_within_limit(frames, hertz, name)
        mono = _checked_mono(blocks, hertz, name)
        yield mono if hertz == rate else _resampled(mono, hertz, rate)


def _open_file(audio: Any, stack: ExitStack) -> tuple[BinaryIO, str]:
    if isinstance(audio, bytes | bytearray):
        return io.BytesIO(audio), "The recording"
    if hasattr(audio, "read"):
        with reraised_as(
            InputError, "The recording's file must be open for binary reading, and able to seek"
        ):
            audio.seek(0)
            memoryview(audio.read(0))
        return cast(BinaryIO, audio), "The recording"
    path = Path(audio)
    with reraised_as(InputError, f"Cannot read {path!s:.200}"):
        if path.exists() and not path.is_file():  # Opening a pipe could wait for ever.
            raise InputError(f"{path} is a folder, a pipe or a device. Give an audio file.")
        return stack.enter_context(path.open("rb")), str(path)


def _as_samples(audio: Any) -> NDArray[Any]:
    expected = "A recording is a path, a file, or numbers in the shape [frames] or [frames, channels]"
    with reraised_as(InputError, expected):
        samples = np.asarray(audio)
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise InputError(f"{expected}, not {type(audio).__name__} of {samples.dtype} {list(samples.shape)}.")
    if samples.dtype.kind != "f" and samples.dtype.itemsize > 4:
        raise InputError(
            f"Samples of {samples.dtype} have no known scale. Give floats from -1 to 1, or int16."
        )
    samples = samples[:, None] if samples.ndim == 1 else samples
    if not 0 < samples.shape[1] <= _MOST_CHANNELS:
        raise InputError(
            f"Samples in the shape {list(samples.shape)} would have {samples.shape[1]:,} channels, where "
            f"1 to {_MOST_CHANNELS} are possible. If channels come first, transpose them."
        )
    return samples


def _sample_blocks(samples: NDArray[Any]) -> Iterator[Floats]:
    full_scale = 1 if samples.dtype.kind == "f" else 2 ** (8 * samples.dtype.itemsize - 1)
    zero, step = int(samples.dtype.kind == "u"), _BLOCK_SAMPLES // samples.shape[1]
    for start in range(0, len(samples), step):
        yield samples[start : start + step].astype(np.float32) / full_scale - zero


def _checked_mono(blocks: Iterable[Floats], rate: int, name: str) -> Iterator[Floats]:
    frames = 0
    for block in blocks:
        if not np.abs(block).max() <= _LOUDEST:
            raise InputError(f"{name} has NaN, infinite or huge samples. They should lie from -1 to 1.")
        frames += len(block)
        _require_within_limit(frames, rate, name)
        yield _mixed(block)
    if not frames:
        raise InputError(f"{name} is empty: it holds no samples.")


def _mixed(block: Floats) -> Floats:
    """The mean of the channels. An inverted one would cancel the rest, so it is turned."""
    if block.shape[1] == 1:
        return block[:, 0]
    centred = np.ascontiguousarray(block.T, np.float64)
    centred -= centred.mean(axis=1, keepdims=True)
    levels = np.sqrt(np.einsum("cf,cf->c", centred, centred))
    agreement = np.einsum("cf,f->c", centred, centred[levels.argmax()])
    opposed = agreement < _OPPOSED_CORRELATION * levels * levels.max()
    mono: Floats = np.where(opposed == opposed[0], block, -block).mean(axis=1)
    return mono


def _require_within_limit(frames: int, rate: int, name: str) -> None:
    if frames > MOST_HOURS * 3600 * rate:
        raise InputError(
            f"{name} lasts {frames / rate / 3600:,.1f} hours, over the limit of {MOST_HOURS}. Split it."
        )


def _resampled(blocks: Iterable[Floats], source: int, target: int) -> Iterator[Floats]:
    stream = require_library("soxr").ResampleStream(source, target, 1, dtype="float32")
    for block in blocks:
        yield stream.resample_chunk(block)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
