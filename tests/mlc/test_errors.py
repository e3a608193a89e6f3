"""Each mistake gives a typed error with its remedy, in a process that goes on."""

import numpy as np
import pytest
import tvm

import infermux
from infermux.plugin import CacheFullError
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.probes import Driver
from infermux_mlc.devices import discovery as devices


def test_a_missing_device(load, checkpoint):
    with pytest.raises(infermux.DeviceUnavailableError, match=r"no device 'cuda:99'.*nvidia-smi"):
        load(checkpoint, device="cuda:99")
    with pytest.raises(infermux.DeviceUnavailableError, match="mlc runs on cuda, metal, vulkan and cpu"):
        load(checkpoint, device="npu")


def test_a_tvm_built_without_the_device(load, checkpoint):
    remedy = "vulkaninfo" if tvm.runtime.enabled("vulkan") else "built without vulkan.*USE_VULKAN"
    with pytest.raises(infermux.DeviceUnavailableError, match=remedy):
        load(checkpoint, device="vulkan:99")


def test_the_cpu_needs_no_c_linker(load, folder, reply, tmp_path, monkeypatch):
    expected = reply(load(folder))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    assert reply(load(folder, cache_dir=tmp_path / "José's cache")) == expected


def test_a_compiler_that_fails_leaves_nothing_behind(load, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")  # It is found, and always fails.
    with pytest.raises(infermux.ModelError, match=r"(?s)could not compile.*status 1.*Compilation error"):
        load(folder, cache_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").rglob("*.json"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 160}, "lacks the kernel gated 160"),
        ({"rms_norm_eps": 1e-4}, "lacks the kernel norm .* 0.0001"),
    ],
)
def test_a_library_for_another_model(load, library, tmp_path, changes, cause):
    with pytest.raises(infermux.ModelError, match=f"for another model.*{cause}.*model_lib"):
        load(write_checkpoint(tmp_path, **changes), model_lib=library)


def test_a_library_for_another_cpu(load, folder, library, monkeypatch):
    monkeypatch.setattr(devices.tvm.target.codegen, "llvm_get_cpu_features", lambda target: [])
    with pytest.raises(infermux.ModelError, match=r"needs a CPU with .*model_lib"):
        load(folder, model_lib=library)


@pytest.mark.parametrize("kept", [None, 0, 100, 20_000])
def test_a_missing_or_truncated_library(load, folder, library, tmp_path, kept):
    path = tmp_path / library.name
    if kept is not None:
        path.write_bytes(library.read_bytes()[:kept])
    with pytest.raises(infermux.ModelError, match="Give the right library as model_lib"):
        load(folder, model_lib=path)


def test_a_missing_or_truncated_shard(load, folder):
    shard = folder / "params_shard_0.bin"
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(infermux.ModelError, match=r"params_shard_0\.bin has 1000 bytes.*again"):
        load(folder)
    shard.unlink()
    with pytest.raises(infermux.ModelError, match=r"params_shard_0\.bin is missing.*again"):
        load(folder)


@pytest.mark.parametrize("name", ["tensor-cache.json", "mlc-chat-config.json"])
@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_a_damaged_index_or_config(load, folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(infermux.ModelError, match=f"cannot read .*{name}.*again"):
        load(folder)


def test_settings_that_the_folder_contradicts(load, folder, edit_json):
    with pytest.raises(infermux.UnsupportedFeatureError, match="holds int8 weights"):
        load(folder, weights="int4")
    with pytest.raises(infermux.UnsupportedFeatureError, match=r"'float16' is not available.*float32"):
        load(folder, activation_data_type="float16")
    edit_json(
        folder / "mlc-chat-config.json", lambda config: config["infermux"]["program"].update(layout="gpu")
    )
    with pytest.raises(infermux.ModelError, match=r"packed for a GPU.*device='gpu'"):
        load(folder)


def test_a_full_kv_cache_changes_nothing(load, checkpoint):
    with load(checkpoint, kv_cache_bytes=256 * 48) as engine:
        assert engine.info.max_num_tokens == 48
        driver = Driver(engine)
        first, others = driver.new_cache(), []
        driver.feed(first, [1, 2, 3])
        with pytest.raises(CacheFullError, match="raise kv_cache_bytes"):
            for _ in range(100):
                others.append(driver.new_cache())
                driver.feed(others[-1], [5])
        survivor = driver.feed(first, [4])
        driver.close(others[0])
        np.testing.assert_array_equal(driver.feed(others[-1], [1, 2, 3, 4]), survivor)


def test_a_program_that_does_not_fit_its_tensors(load, folder, edit_json):
    def widen(config):
        config["infermux"]["program"]["nodes"][-1]["packing"]["inputs"] *= 2

    edit_json(folder / "mlc-chat-config.json", widen)
    with pytest.raises(infermux.ModelError, match=r"lacks lm_head.*panels as uint8.*Convert the model again"):
        load(folder)


def test_more_sessions_than_pages_take_turns(load, checkpoint):
    with load(checkpoint, kv_cache_bytes=256 * 48) as engine:
        session = engine.create_session(temperature=0)
        session.add_query_chunk("Hello world")
        alone = session.clone().predict(max_new_tokens=8).token_ids
        candidates = session.predict(max_new_tokens=8, num_responses=12).candidates
    assert [candidate.token_ids for candidate in candidates] == [alone] * 12
