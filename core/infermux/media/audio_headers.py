"""What a WAV, MP3 or Ogg file says of its own length, which FFmpeg trusts, or ignores in silence."""

import re
import struct
from typing import BinaryIO

import attrs

# A program that writes to a pipe cannot go back for the size, and puts one near 2 or 4 GiB.
_PLACEHOLDER_BYTES = 0x7F000000
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_TAG = re.compile(rb"ID3[\x02-\x04]\0|TAG|APETAGEX")
_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")
_MOST_CHUNKS = 1_000
_LONGEST_OGG_PAGE = 65_307


@attrs.frozen(kw_only=True)
class WavLength:
    #: Whether samples go on past the size that the header gives.
    is_understated: bool
    missing_seconds: float


def read_wav_length(file: BinaryIO, size: int) -> WavLength | None:
    """`None` for any other kind of file."""
    head = _read(file, 0, 12)
    if head[:4] not in (b"RIFF", b"RF64") or head[8:] != b"WAVE":
        return None
    start, bytes_a_second, long_size = 12, 0, None
    for _ in range(_MOST_CHUNKS):
        name, stated = struct.unpack("<4sI", _read(file, start, 8).ljust(8, b"\0"))
        start += 8
        if name == b"fmt ":
            bytes_a_second = int.from_bytes(_read(file, start + 8, 4), "little")
        elif name == b"ds64":
            long_size = int.from_bytes(_read(file, start + 8, 8), "little")
        elif name == b"data":
            is_known = long_size is not None or stated < _PLACEHOLDER_BYTES
            end = start + (stated if long_size is None else long_size)
            return WavLength(
                is_understated=end < size and not _begins_metadata(file, end, size),
                missing_seconds=(end - size) / bytes_a_second if is_known and bytes_a_second else 0,
            )
        start += stated + stated % 2
        if start >= size:
            break
    return None


def stated_mp3_bytes(file: BinaryIO) -> int:
    """From the first frame's Xing header, after any ID3 tag. 0 if there is none."""
    tag = _read(file, 0, 10)
    start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0
    header = _XING.search(_read(file, start, 64))
    return int.from_bytes(header[1]) if header else 0


def ends_inside_an_ogg_page(file: BinaryIO, size: int) -> bool:
    if _read(file, 0, 4) != b"OggS":
        return False
    _, mark, rest = _read(file, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE).rpartition(b"OggS\0")
    page, header = mark + rest, 27
    segments = page[header - 1] if len(page) >= header else 0
    return bool(mark) and len(page) < header + segments + sum(page[header : header + segments])


def _begins_metadata(file: BinaryIO, offset: int, size: int) -> bool:
    """A chunk of odd size should be followed by one byte of padding, and often is not."""
    for start in {offset, offset + offset % 2}:
        head = _read(file, start, 8)
        fits = start + 8 + int.from_bytes(head[4:], "little") <= size
        if not head or _TAG.match(head) or (_CHUNK_NAME.match(head) and fits):
            return True
    return False


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
