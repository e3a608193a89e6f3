"""What `list`, `rm` and `cache list` make of the cache, and `pull` on each backend."""

import json
import os

import pytest

import infermux
from infermux.loading.inventory import local_models, remove_converted
from infermux.models.store import ModelStore
from infermux.models.store_entry import MANIFEST


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr("infermux.models.hub.downloads", list)


def old_entry(store, **key):
    """As release 0.1.0 left it: with no digests, and no record of a load."""
    folder = store.get_or_build(key, lambda new: (new / "file").write_text("whole"))
    (folder / MANIFEST).write_text(json.dumps({"version": 1, "key": key, "files": {"file": 5}}))


def test_rm_takes_what_earlier_converters_left(checkpoint, tmp_path):
    store = ModelStore(tmp_path)
    old_entry(store, model=str(checkpoint), fingerprint="1", converter="3", backend="mlc")
    old_entry(store, model="./as/typed", fingerprint="1", **{"compiled for": "a GPU"})
    old_entry(store, model="compiled library", compiler="7", backend="mlc")
    old_entry(store, model="owner/other", fingerprint="2", backend="openvino")
    infermux.load(checkpoint, backend="onnxruntime", cache_dir=tmp_path).close()
    ours, other = local_models(store)
    assert (ours.name, len(ours.entries), ours.ready_for) == (str(checkpoint), 3, {"onnxruntime"})
    remove_converted(store, ours)
    assert store.entries() == other.entries and local_models(store) == [other]


def test_a_library_stays_while_another_model_uses_it(checkpoint, cli, tmp_path):
    twin = tmp_path / "twin"
    twin.mkdir()
    for path in checkpoint.iterdir():
        os.link(path, twin / path.name)
    cache, stages = tmp_path / "cache", []
    for model in (checkpoint, twin):
        cli("pull", model, "-b", "mlc", "--device", "cpu", "--cache-dir", cache)
    rows = cli("cache", "list", "--cache-dir", cache).stdout.splitlines()
    (library,) = [row for row in rows if "compiled library" in row]
    assert str(checkpoint) in library and str(twin) in library
    cli("rm", checkpoint, "--cache-dir", cache)
    settings = {"backend": "mlc", "device": "cpu", "cache_dir": cache}
    infermux.load(twin, **settings, on_progress=lambda stage, *_: stages.append(stage)).close()
    assert stages == []
    cli("rm", "twin", "--cache-dir", cache)
    assert ModelStore(cache).entries() == [] and (twin / "model.safetensors").exists()
