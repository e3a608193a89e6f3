"""Opens an audio file with libsndfile, which by itself reads part of a damaged one without a word."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from infermux.contract.errors import InputError
from infermux.media import require_library

_UNKNOWN_FRAMES = 2**63 - 1
# A program that writes to a pipe cannot go back for the size, and puts one near 2 or 4 GiB.
_PLACEHOLDER_BYTES = 0x7F000000
_SHORT_CHUNK = re.compile(r"(?m)^ *(?:data|SSND|Riff size) : (\d+) \(should be (\d+)\)")
_LONGEST_OGG_PAGE = 65_307
# The highest bit rate over the lowest.
_MP3_RATE_RANGE = 40


@contextmanager
def open_sound(file: BinaryIO, name: str) -> Iterator[tuple[Any, int | None]]:
    """A `soundfile.SoundFile` to read once from its start, and about how many frames it has, if it says."""
    soundfile = require_library("soundfile")

    class Sequential(soundfile.SoundFile):  # type: ignore[misc, name-defined]
        def seekable(self) -> bool:
            return False  # Or soundfile seeks after each read, and MP3 frames lose their bit reservoir.

    size = file.seek(0, os.SEEK_END)
    if not size:
        raise InputError(f"{name} is empty.")
    try:
        with soundfile.SoundFile(_Bytes(file)) as sound:
            frames = None if sound.frames == _UNKNOWN_FRAMES else sound.frames
            is_estimate = sound.format == "MP3" and not _stated_mp3_bytes(file)
            if _is_truncated(sound, file, size):
                raise InputError(f"{name} is truncated: it ends in the middle of its audio. Copy it again.")
        with Sequential(_Overstated(file, size) if is_estimate else _Bytes(file)) as sound:
            yield sound, frames
    except soundfile.LibsndfileError as error:
        raise InputError(  # Not its message, which for a bad MP3 says that the file does not exist.
            f"{name} is truncated or damaged, or is not WAV, FLAC, MP3 or Ogg audio. "
            "Convert other formats first, as with: ffmpeg -i FILE audio.flac"
        ) from error


class _Bytes:
    """A file from its start and without its name, so that only its content decides the format."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell
        file.seek(0)


class _Overstated:
    """An MP3 that states no length. libsndfile stops at an estimate from its size and first frame."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self.tell = file, size, file.tell
        file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset + _MP3_RATE_RANGE * self._size * (whence == os.SEEK_END), whence)

    def read(self, count: int) -> bytes:
        # The decoder looks for a tag at the pretended end, and stops at the real one.
        return bytes(count) if self.tell() > self._size else self._file.read(count)


def _is_truncated(sound: Any, file: BinaryIO, size: int) -> bool:
    if sound.format == "MP3":
        return _stated_mp3_bytes(file) > size
    if sound.format == "OGG":
        return _ends_inside_a_page(file, size)
    if sound.format == "FLAC":
        return 0 < sound.frames < _UNKNOWN_FRAMES and not _reaches_last_frame(sound)
    sizes = _SHORT_CHUNK.findall(sound.extra_info)
    return any(int(found) < int(stated) < _PLACEHOLDER_BYTES for stated, found in sizes)


def _reaches_last_frame(sound: Any) -> bool:
    try:
        sound.seek(sound.frames - 1)
    except RuntimeError:
        return False
    return True


def _stated_mp3_bytes(file: BinaryIO) -> int:
    """From the first frame's Xing header, after any ID3 tag. 0 if there is none."""
    file.seek(0)
    tag = file.read(10)
    file.seek(10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0)
    header = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64))
    return int.from_bytes(header[1]) if header else 0


def _ends_inside_a_page(file: BinaryIO, size: int) -> bool:
    file.seek(max(0, size - _LONGEST_OGG_PAGE))
    _, mark, rest = file.read().rpartition(b"OggS\0")
    page, header = mark + rest, 27
    segments = page[header - 1] if len(page) >= header else 0
    return bool(mark) and len(page) < header + segments + sum(page[header : header + segments])
