import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux import ModelError
from infermux.models.store import ModelStore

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
