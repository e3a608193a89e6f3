"""Tells Linux how to hold the weights, which the runtime has no options for. No content changes."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import psutil

_HUGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25  # From Linux 6.1.
#: Moving takes as long as a few dozen tokens, so it is spread over that many, and never delays the first.
_STEPS = 32
_ANONYMOUS = re.compile(rb"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$")
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def mapped_chunks() -> set[int]:
    """The address of each aligned stretch of the process's own memory that could be one huge page."""
    if sys.platform != "linux" or not _SETTING.exists() or "[never]" in _SETTING.read_text():
        return set()
    chunks: set[int] = set()
    for span in _ANONYMOUS.findall(Path("/proc/self/maps").read_bytes()):
        start, end = (int(address, 16) for address in span)
        chunks.update(range(start + -start % _HUGE_BYTES, end - _HUGE_BYTES + 1, _HUGE_BYTES))
    return chunks


def unmap_pages_of(file: Path) -> None:
    """Repacking a tied head reads all of its file's table, of which later steps need only a few rows."""
    if sys.platform == "linux":
        for mapping in psutil.Process().memory_maps(grouped=False):
            if mapping.path == str(file.resolve()) and not (mapping.anonymous or mapping.swap):  # Unwritten.
                start = ctypes.c_void_p(int(mapping.addr.split("-")[0], 16))
                ctypes.CDLL(None).madvise(start, ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)


class HugePages:
    """Decoding reads every weight for each token, and with small pages much of that time goes to
    translating addresses, above all in a virtual machine.

    The runtime repacks its weights into memory from `malloc` and does not say where, so `chunks` are those
    that opening the model added.
    """

    def __init__(self, chunks: set[int]) -> None:
        self._waiting = sorted(chunks)
        self._per_step = -(-len(chunks) // _STEPS)

    @property
    def is_done(self) -> bool:
        return not self._waiting

    def advance(self) -> None:
        """Move the next few chunks. One that the kernel refuses stays as it is."""
        for _ in range(min(self._per_step, len(self._waiting))):
            libc, span = (
                ctypes.CDLL(None),
                (ctypes.c_void_p(self._waiting.pop()), ctypes.c_size_t(_HUGE_BYTES)),
            )
            resident = ctypes.create_string_buffer(_HUGE_BYTES // mmap.PAGESIZE)
            # A huge page would fill in what was never touched, such as a thread's stack.
            if not libc.mincore(*span, resident) and resident.raw.count(0) <= len(resident) // 8:
                libc.madvise(*span, _MADV_COLLAPSE)
