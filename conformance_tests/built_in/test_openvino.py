"""What only the `openvino` backend does."""

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux.plugin import spread_weights
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import COVERING, FAMILIES
from infermux_openvino.convert import matrices
from infermux_openvino.convert.spreading import has_outliers
from infermux_openvino.decode.blocks import HostMemory

IDS = np.random.default_rng(0).integers(60, 90, 200).tolist()


def logprobs(model, **settings):
    with infermux.load(model, threads=1, **settings) as engine:
        return engine.create_session().next_logprobs(IDS)


@pytest.mark.parametrize("family", COVERING)
def test_no_operation_keeps_a_model_from_being_paged(tmp_path, family):
    model = write_checkpoint(tmp_path, **FAMILIES[family])
    with infermux.load(model, backend="openvino", threads=1, supported_lora_ranks=[2]) as engine:
        assert infermux.Feature.BATCH in engine.info.features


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
    monkeypatch.setattr(matrices, "has_outliers", lambda weights: False)
    assert spread < divergence("plain") / 3
