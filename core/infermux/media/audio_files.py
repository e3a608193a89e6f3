"""Decodes a file's audio with FFmpeg's libraries: all that is there, whatever its header says."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import attrs
import numpy as np

from infermux.contract.errors import InputError
from infermux.contract.protocols import Floats
from infermux.media import require_library
from infermux.media.audio_headers import ends_inside_an_ogg_page, read_wav_length, stated_mp3_bytes

# FFmpeg knows more, but playlists and the like make it open other files and addresses.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,ogg,matroska,mov,aac,amr,asf,avi,mpegts,nistsphere"
_NAMES = "WAV, FLAC, MP3 or Ogg, nor WebM, M4A, AAC, AIFF or a video with sound"
# Recorders misstate a length by a header or a buffer. With more than this missing, words are.
_SPARE_SECONDS = 0.25
_MOST_DAMAGED_SHARE = 0.1
_BLOCK_SAMPLES = 1 << 16


@attrs.frozen(kw_only=True)
class Sound:
    rate: int
    seconds: float
    #: Each `[frames, channels]`.
    blocks: Iterator[Floats]


@contextmanager
def open_sound(file: BinaryIO, name: str) -> Iterator[Sound]:
    av = require_library("av")
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise InputError(f"{name} is empty.")
    wav = read_wav_length(file, size)
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if wav and wav.is_understated:
        options["ignore_length"] = "1"

    def open_container() -> Any:
        return av.open(_Bytes(file, size), "r", container_options=options, metadata_errors="ignore")

    try:
        with open_container() as container:
            stream = _audio_stream(container, name)
            rate, stated = stream.rate, _stated_seconds(container, stream)
            seconds = _seconds_present(container, stream)
        missing = wav.missing_seconds if wav else stated - seconds
        missing = max(missing, seconds * (stated_mp3_bytes(file) / size - 1))
        if missing > _SPARE_SECONDS or ends_inside_an_ogg_page(file, size):
            raise InputError(
                f"{name} is truncated: it ends in the middle of its audio. Copy it again, or keep what is "
                "there with: ffmpeg -i FILE audio.flac"
            )
        with open_container() as container:
            frames = _frames(container, _audio_stream(container, name), name)
            yield Sound(rate=rate, seconds=seconds, blocks=_blocks(frames, rate))
    except (av.FFmpegError, EOFError) as error:
        raise InputError(
            f"{name} is truncated or damaged, or is not {_NAMES}. "
            "Convert other formats first, as with: ffmpeg -i FILE audio.flac"
        ) from error


class _Bytes:
    """A file from its start and without its name, so that only its content decides the format."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self.read, self.tell = file, size, file.read, file.tell
        file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """A damaged header may point anywhere."""
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return self._file.seek(min(max(origin + offset, 0), self._size))


def _audio_stream(container: Any, name: str) -> Any:
    if not container.streams.audio:
        raise InputError(f"{name} has no audio track.")
    if (stream := container.streams.best("audio")) is None or stream.codec_context is None:
        raise InputError(f"{name} is damaged, or its audio has a codec that FFmpeg cannot decode.")
    return stream


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 where the file states none, and FFmpeg could only guess from the bit rate."""
    is_stated = container.format.name.partition(",")[0] in ("flac", "aiff", "mov")
    return float(stream.duration * stream.time_base) if is_stated and stream.duration else 0.0


def _seconds_present(container: Any, stream: Any) -> float:
    """From the packets, which is far quicker than decoding them."""
    ticks = end = 0
    for packet in container.demux(stream):
        ticks += packet.duration or 0
        end = max(end, (packet.pts or 0) - (stream.start_time or 0))
    # A track in MP4 may have gaps, which its stated length counts.
    return float((max(ticks, end) if container.format.name.startswith("mov") else ticks) * stream.time_base)


def _frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """A player skips a packet that it cannot decode, such as the tag between two joined MP3s."""
    packets = damaged = 0
    for packet in container.demux(stream):
        packets += 1
        try:
            yield from packet.decode()
        except require_library("av").InvalidDataError:
            damaged += 1
    if damaged > max(1, _MOST_DAMAGED_SHARE * packets):
        raise InputError(f"{name} is damaged: {damaged} of its {packets} packets cannot be decoded.")


def _blocks(frames: Iterator[Any], rate: int) -> Iterator[Floats]:
    """The rate and the channels may change where recordings were joined."""
    for (_, _, channels), run in itertools.groupby(frames, _form):
        size = max(1, _BLOCK_SAMPLES // channels)
        resampler = require_library("av").AudioResampler("flt", rate=rate, frame_size=size)
        for frame in itertools.chain(run, [None]):
            if frame is not None:
                frame.pts = None  # Gaps and overlaps in the times are no concern of the samples.
            for block in resampler.resample(frame):
                yield np.asarray(block.to_ndarray(), np.float32).reshape(-1, channels)


def _form(frame: Any) -> tuple[tuple[str, str], int, int]:
    return (frame.format.name, frame.layout.name), frame.sample_rate, frame.layout.nb_channels
