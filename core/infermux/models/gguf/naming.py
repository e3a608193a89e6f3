"""What can be told of GGUF files without parsing them."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TypeVar

P = TypeVar("P", bound=PurePath)

GGUF = "gguf"
MAGIC = b"GGUF"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_MOST_PARTS = 1024
# Vision encoders, and statistics for quantising.
_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix(_\w+)?\.gguf$", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its first bytes, since Ollama's blobs have no extension."""
    with suppress(OSError):
        if os.path.isfile(path):  # noqa: PTH113 - This never raises, unlike Path's.
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def parts_of(path: P) -> list[P]:
    """All the files of a split model, given any one of them. A whole model has one."""
    match = _PART.search(path.name)
    if not match or not 0 < (count := int(match[1])) <= _MOST_PARTS:
        return [path]
    return [path.with_name(_PART.sub(f"-{n:05}-of-{count:05}", path.name)) for n in range(1, count + 1)]


def is_companion(path: PurePath) -> bool:
    """Whether it is published beside models without being one."""
    return bool(_COMPANION.search(path.name))


def has_tag(path: PurePath, tag: str) -> bool:
    """Whether its name has a quantisation such as `Q4_K_M`. `F16` does not name a `BF16` file."""
    return bool(re.search(rf"(^|[-._]){re.escape(tag)}[-.]", path.name, re.IGNORECASE))
