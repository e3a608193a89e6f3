"""Damaged and hostile files get a typed error, without much memory."""

import io
import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest

import infermux
from infermux.models.gguf.header import parse_header, read_header

HUGE = 1 << 62


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def replaced(data, after, code, value):
    """With another number just behind the bytes `after`."""
    place, new = data.index(after) + len(after), struct.pack(f"<{code}", value)
    return data[:place] + new + data[place + len(new) :]


def refusal(data, folder):
    (path := folder / "model.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(infermux.ModelError) as raised:
            infermux.load(path, backend="reference")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    return str(raised.value)


def test_it_reads_what_the_gguf_package_reads(gguf_file):
    header, theirs = read_header(gguf_file), gguf.GGUFReader(gguf_file)
    stated = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata.keys() == stated.keys()
    for key, value in stated.items():
        assert header.metadata[key] == (pytest.approx(value) if isinstance(value, float) else value)
    assert {name: (x.offset, x.shape) for name, x in header.tensors.items()} == {
        tensor.name: (tensor.data_offset, tensor.data.shape) for tensor in theirs.tensors
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (start(0, 0, version=1), "version 1"),
        (start(0, 0, version=3 << 24), "Little-endian"),
        (start(HUGE, 0), "tensors, over the limit"),
        (start(0, HUGE), "keys, over the limit"),
        (start(0, 1) + struct.pack("<Q", HUGE), "truncated"),
        (start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, HUGE), "items in an array"),
        (start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, 1 << 21), "truncated"),
        (start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is 0"),
        (start(1, 0) + text(b"a") + struct.pack("<I", 1 << 31), "axes"),
        (start(1, 0) + text(b"a") + struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0), "truncated"),
        (start(1, 0) + text(b"a") + struct.pack("<IQQIQ", 2, 0, HUGE, 8, 0), "a tensor is empty"),
        (start(1, 0) + text(b"a") + struct.pack("<IQIQ", 1, 33, 8, 0), "not whole blocks of Q8_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused(data, cause, tmp_path):
    assert cause in refusal(data, tmp_path)


@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(gguf_file, share, tmp_path):
    data = gguf_file.read_bytes()
    assert "truncated" in refusal(data[: int(share * len(data))], tmp_path)


def test_an_unknown_type_is_named(gguf_file, tmp_path):
    entry = text(b"output_norm.weight") + struct.pack("<IQ", 1, 64)
    message = refusal(replaced(gguf_file.read_bytes(), entry, "I", 999), tmp_path)
    assert "'output_norm.weight' has the unknown type 999" in message


@pytest.mark.parametrize(
    "key",
    [
        "block_count",
        "embedding_length",
        "feed_forward_length",
        "attention.head_count",
        "attention.key_length",
    ],
)
@pytest.mark.parametrize("value", [0, 1 << 30, (1 << 32) - 1])
def test_an_absurd_size_is_refused(gguf_file, key, value, tmp_path):
    entry = text(f"llama.{key}".encode()) + struct.pack("<I", 4)
    assert "model.gguf" in refusal(replaced(gguf_file.read_bytes(), entry, "I", value), tmp_path)


def test_changed_bytes_give_no_other_error(gguf_file):
    data, rng = gguf_file.read_bytes(), np.random.default_rng(0)
    end = min(tensor.offset for tensor in read_header(gguf_file).tensors.values())
    parsed = 0
    for _ in range(300):
        changed = bytearray(data[:end])
        changed[rng.integers(end)] = rng.integers(256)
        with suppress(infermux.ModelError):
            parsed += bool(parse_header(io.BytesIO(changed), len(data), Path("changed.gguf")).tensors)
    assert 0 < parsed < 300
