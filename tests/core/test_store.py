import errno
import json
import mmap
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux import ModelError
from infermux.models.checkpoint import Checkpoint
from infermux.models.store import ModelStore
from infermux.models.store_entry import MANIFEST, SMALL_FILE_BYTES

KEY = {"model": "m"}


def write(folder):
    (folder / "weights").write_text("whole")


def test_two_at_once_build_once(tmp_path):
    builds, both_started = [], threading.Barrier(2)

    def get(_):
        both_started.wait()
        return ModelStore(tmp_path).get_or_build(KEY, lambda folder: builds.append(write(folder)))

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(get, range(2)))) == len(builds) == 1


def test_a_full_disk_leaves_nothing(tmp_path):
    def fill(folder):
        write(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ModelError, match=r"No space.*cache_dir"):
        ModelStore(tmp_path).get_or_build(KEY, fill)
    assert not list(tmp_path.rglob("weights"))


@pytest.mark.parametrize("damaged", ["weights", "infermux-entry.json"])
def test_a_damaged_entry_is_built_again(tmp_path, damaged):
    store = ModelStore(tmp_path)
    (store.get_or_build(KEY, write) / damaged).write_text("[]")
    assert store.entries() == []
    assert (store.get_or_build(KEY, write) / "weights").read_text() == "whole"


def test_clear_spares_what_is_not_its_own_or_is_being_built(tmp_path):
    store = ModelStore(tmp_path)
    store.get_or_build(KEY, write)
    (tmp_path / "converted" / "notes").mkdir()
    store.get_or_build({"model": "other"}, lambda folder: (write(folder), store.clear()))
    assert [entry.key for entry in store.entries()] == [{"model": "other"}]
    assert (tmp_path / "converted" / "notes").exists()


def flip_a_byte(path):
    with path.open("rb+") as file:
        file.write(b"?")


@pytest.mark.parametrize(
    ("name", "size", "is_seen_at_load"),
    [("graph", 9, True), ("model.so", SMALL_FILE_BYTES + 1, True), ("weights", SMALL_FILE_BYTES + 1, False)],
)
def test_damage_that_keeps_the_size(tmp_path, cli, name, size, is_seen_at_load):
    def first_byte():
        folder = ModelStore(tmp_path).get_or_build(KEY, lambda new: (new / name).write_bytes(bytes(size)))
        return folder / name, (folder / name).read_bytes()[:1]

    flip_a_byte(first_byte()[0])
    if not is_seen_at_load:
        assert f"{name} changed" in cli("cache", "verify", "--cache-dir", tmp_path, fails=True).stdout
    assert first_byte()[1] == b"\0"
    assert cli("cache", "verify", "--cache-dir", tmp_path).stdout == "Sound entries: 1\n"


def test_an_entry_without_digests_still_opens(tmp_path):
    store = ModelStore(tmp_path)
    manifest = store.get_or_build(KEY, write) / MANIFEST
    manifest.write_text(json.dumps({"version": 1, "key": KEY, "files": {"weights": 5}}))
    assert store.get_or_build(KEY, pytest.fail) == manifest.parent


def test_a_file_in_use_is_never_written_over(tmp_path):
    store = ModelStore(tmp_path)
    folder = store.get_or_build(KEY, write)
    with (
        (folder / "weights").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as used,
    ):
        (folder / MANIFEST).unlink()
        store.get_or_build(KEY, lambda new: (new / "weights").write_text("other"))
        assert (used[:], (folder / "weights").read_text()) == (b"whole", "other")


def test_a_builder_may_leave_read_only_files(tmp_path):
    store = ModelStore(tmp_path)
    folder = store.get_or_build(KEY, lambda new: (write(new), (new / "weights").chmod(0o444)))
    assert (folder / "weights").stat().st_mode & 0o200  # Root could open it anyway.
    assert store.clear() > 0 and not folder.exists()


def test_an_empty_tensor_is_read(tmp_path):
    safetensors.numpy.save_file({"a": np.ones((2, 0), np.float16)}, path := tmp_path / "model.safetensors")
    assert Checkpoint(path).tensor("a", (2, 0)).shape == (2, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_a_sound_checkpoint_is_not_blamed_for_a_lack_of_memory(tmp_path):
    size = 1 << 30
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    code = """
import pathlib, psutil, resource, sys
from infermux.models.checkpoint import Checkpoint
assert "a" in Checkpoint(pathlib.Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (100 << 20)] * 2)
Checkpoint(pathlib.Path(sys.argv[1]))
"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=False)
    assert "ModelError: There is not enough memory" in done.stderr.splitlines()[-1]


def test_a_model_with_only_a_sentencepiece_tokenizer_gets_a_way_forward(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(ModelError, match=r"only tokenizer\.model.*save_pretrained"):
        infermux.load(folder, backend="reference")
