"""Leaves out the metadata of a PNG file, over which Pillow may refuse a picture that every viewer shows."""

import zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_MOST_CHUNKS = 1_000_000


def without_metadata(file: bytes) -> bytes:
    """The chunks that hold the picture, and a sound one that says which way is up."""
    kept, start = [SIGNATURE], len(SIGNATURE)
    for _ in range(_MOST_CHUNKS):
        if start >= len(file):
            break
        end = start + 12 + int.from_bytes(file[start : start + 4])
        name = file[start + 4 : start + 8]
        if name in _PICTURE or (name == b"eXIf" and _has_right_checksum(file[start:end])):
            kept.append(file[start:end])
        start = end
    return b"".join(kept)


def _has_right_checksum(chunk: bytes) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
