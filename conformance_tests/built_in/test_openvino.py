"""What only the `openvino` backend does."""

from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux.plugin import spread_weights
from infermux_conformance import checks, variants
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import COVERING, FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.probes import Driver
from infermux_openvino import engine as engine_module
from infermux_openvino.convert import matrices
from infermux_openvino.convert.spreading import has_outliers
from infermux_openvino.decode.blocks import HostMemory
from infermux_openvino.devices import precision
from infermux_openvino.runtime import ov

IDS = np.random.default_rng(0).integers(60, 90, 200).tolist()


def logprobs(model, **settings):
    with infermux.load(model, threads=1, **settings) as engine:
        return engine.create_session().next_logprobs(IDS)


@pytest.mark.parametrize("family", COVERING)
def test_no_operation_keeps_a_model_from_being_paged(tmp_path, family):
    model = write_checkpoint(tmp_path, **FAMILIES[family])
    with infermux.load(model, backend="openvino", threads=1, supported_lora_ranks=[2]) as engine:
        assert infermux.Feature.BATCH in engine.info.features


@pytest.fixture
def compiled(monkeypatch):
    """The decoders that were compiled."""
    found, compile_model = [], engine_module.compile_model
    monkeypatch.setattr(
        engine_module, "compile_model", lambda *a: found.append(compile_model(*a)) or found[-1]
    )
    return found


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3.5-moe", {"PagedCausalConv1D", "PagedGatedDeltaNet", "GatherMatmul"}),
        ("granite4-hybrid", {"PagedCausalConv1D", "PagedSelectiveSSM", "GatherMatmul"}),
    ],
)
def test_fused_kernels_run_on_experts_that_stay_quantised(tmp_path, compiled, family, kernels):
    infermux.load(write_checkpoint(tmp_path, **NEWER_FAMILIES[family]), backend="openvino", threads=1).close()
    nodes = {n.get_rt_info()["layerType"].astype(str): n for n in compiled[0].get_runtime_model().get_ops()}
    assert kernels <= nodes.keys()
    assert nodes["GatherMatmul"].get_input_element_type(1) == ov.Type.i8


@pytest.mark.parametrize("family", ["qwen3.5", "granite4-hybrid"])
def test_recurrent_state_where_nothing_is_paged(tmp_path, family):
    model = write_checkpoint(tmp_path, **NEWER_FAMILIES[family])
    stateful = {"openvino": {"attention": "stateful"}}
    engine = infermux.load(model, backend="openvino", weights="float32", threads=1, backends=stateful)
    with closing(variants.Variant(engine, model)) as variant:
        checks.check_snapshots(variant)


def test_sliding_layers_and_dropped_snapshots_give_their_blocks_back(tmp_path, monkeypatch):
    monkeypatch.setattr(HostMemory, "first_tokens", 1)
    model = write_checkpoint(tmp_path, **NEWER_FAMILIES["lfm3"])
    with infermux.load(model, backend="openvino", threads=1) as engine:
        driver = Driver(engine)
        cache = driver.new_cache()
        for _ in range(25):
            driver.forward((cache, IDS[:20], 1))
            driver.call(cache.snapshot)
        (ring,), (state,) = cache.rings, cache.states
        assert len(ring.blocks) * ring.pool.block_bytes <= driver.info.ring_bytes
        assert len(ring.pool._users) <= 6 < len(cache.pages.blocks)
        assert len(state.pool._users) <= 3
        driver.close_all()


@pytest.mark.parametrize("attention", ["paged", "stateful"])
def test_each_type_of_cache(checkpoint, attention):
    exact, sizes = logprobs(checkpoint, backend="reference"), []
    for kind, limit in {"float32": 0.01, "float16": 0.01, "int8": 0.03}.items():
        settings = {"kv_cache_type": kind, "backends": {"openvino": {"attention": attention}}}
        with infermux.load(checkpoint, backend="openvino", threads=1, **settings) as engine:
            actual = engine.create_session().next_logprobs(IDS)
            sizes.append(Driver(engine).info.cache_bytes_per_token)
        assert (np.exp(exact) * (exact - actual)).sum(axis=-1).mean() < limit
    assert sizes[0] == 2 * sizes[1] > 2 * sizes[2]


def test_arm_rounds_whole_rows_and_only_beside_signed_weights(checkpoint, compiled, monkeypatch):
    monkeypatch.setattr(precision, "is_arm", lambda: True)
    settings = {"backend": "openvino", "threads": 1, "activation_data_type": "int8"}
    infermux.load(checkpoint, weights="int8", **settings).close()
    assert compiled[0].get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 2**64 - 1
    with pytest.raises(infermux.UnsupportedFeatureError, match="int4 weights"):
        infermux.load(checkpoint, weights="int4", **settings)


def test_the_pool_keeps_its_blocks_as_it_grows(checkpoint, monkeypatch):
    monkeypatch.setattr(HostMemory, "first_tokens", 1)
    actual = logprobs(checkpoint, backend="openvino", weights="float32", sequence_batch_size=20)
    np.testing.assert_allclose(actual, logprobs(checkpoint, backend="reference"), atol=0.001)


@pytest.mark.parametrize("width", [192, 100, 7])
def test_spreading_both_sides_keeps_the_product(width):
    x, weights = np.random.default_rng(0).normal(size=(2, 1500, width)).astype(np.float32)
    product = spread_weights(x[:3].copy()) @ spread_weights(weights.copy()).T
    np.testing.assert_allclose(product, x[:3] @ weights.T, atol=1e-4)


def test_a_huge_weight_does_not_wipe_out_the_rest_of_its_row(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "model")
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    down = tensors["model.layers.0.mlp.down_proj.weight"]
    assert not has_outliers(down)
    tensors["model.layers.0.mlp.up_proj.weight"][0] = 0  # So that the huge weights add nothing themselves.
    down[:8, 0] = 20
    assert has_outliers(down)
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    exact = logprobs(model, backend="reference")

    def divergence(cache):
        actual = logprobs(model, backend="openvino", weights="int8", cache_dir=tmp_path / cache)
        return (np.exp(exact) * (exact - actual)).sum(axis=-1).mean()

    spread = divergence("spread")
    monkeypatch.setattr(matrices, "has_outliers", lambda weights, rows_are_mixed: False)
    assert spread < divergence("plain") / 3
