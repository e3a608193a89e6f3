"""The advice that the ONNX Runtime backend gives Linux changes no content, and takes no more memory."""

import mmap
import sys

import psutil
import pytest

from infermux_onnxruntime.pages import HugePages, mapped_chunks, unmap_pages_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The advice is for Linux.")
MEGABYTE = 1 << 20


def test_huge_pages_do_not_fill_memory_that_was_hardly_touched():
    before = mapped_chunks()
    sparse, dense = (mmap.mmap(-1, 64 * MEGABYTE, access=mmap.ACCESS_COPY) for _ in range(2))
    sparse[::MEGABYTE] = b"s" * 64
    dense[:] = content = bytes(range(256)) * (len(dense) // 256)
    pages, resident = HugePages(mapped_chunks() - before), psutil.Process().memory_info().rss
    for _ in range(40):
        pages.advance()
    assert psutil.Process().memory_info().rss - resident < 16 * MEGABYTE
    assert dense[:] == content


@pytest.mark.parametrize("written", [False, True])
def test_a_file_is_unmapped_only_if_nothing_was_written_to_its_pages(tmp_path, written):
    path = tmp_path / "model.onnx.data"
    path.write_bytes(b"a" * MEGABYTE)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as memory:
        if written:
            memory[0] = ord("b")
        content = memory[:]
        unmap_pages_of(path)
        (mapping,) = (found for found in psutil.Process().memory_maps() if found.path == str(path))
        assert bool(mapping.rss) == written
        assert memory[:] == content
