"""Hybrids, mixtures of experts and Gemma 4 in the smaller weight types, and what converting experts costs."""

import numpy as np
import pytest
from test_resources import printed, start

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES

IDS = np.random.default_rng(0).integers(70, 90, 60).tolist()
# Between them, they have every operation and every kind of experts.
COVERING = ("qwen3.5-moe", "qwen3-moe", "gemma4", "gemma4-moe", "granite4-hybrid", "gpt-oss")


def divergence(model, **settings):
    """The median over the tokens, since rounding makes a few of them choose other experts."""
    with infermux.load(model, backend="reference") as engine:
        expected = engine.create_session().next_logprobs(IDS)
    with infermux.load(model, device="cpu", threads=1, sequence_batch_size=19, **settings) as engine:
        actual = engine.create_session().next_logprobs(IDS)
    result = np.median((np.exp(expected) * (expected - actual)).sum(axis=-1))
    print(f"KL {result:.2g}")
    return result


@pytest.mark.parametrize(("weights", "limit"), [("float16", 1e-4), ("int8", 0.03), ("int4", 1.0)])
@pytest.mark.parametrize("family", COVERING)
def test_weight_types(runtime, tmp_path, family, weights, limit):
    model = write_checkpoint(tmp_path, **NEWER_FAMILIES[family])
    assert divergence(model, backend=runtime, weights=weights) < limit


@pytest.mark.parametrize(
    ("changes", "activations"), [({"intermediate_size": 40}, "default"), ({}, "float32")]
)
def test_experts_that_suit_no_integer_kernel(runtime, tmp_path, changes, activations):
    model = write_checkpoint(tmp_path, **NEWER_FAMILIES["gpt-oss"] | changes)
    assert divergence(model, backend=runtime, weights="int8", activation_data_type=activations) < 0.01


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_conversion_holds_one_layers_experts_at_most(runtime, tmp_path, weights):
    """Against the same model with small experts."""
    code = """
        from infermux.loading import config, load, registry
        load.convert(config.read_config(None, settings), registry.Registry.installed())
        print(peak())
    """
    experts, layers, peaks = 16, 6, []
    for size in (32, 2048):
        shape = {"num_experts": experts, "moe_intermediate_size": size, "num_hidden_layers": layers}
        model = write_checkpoint(tmp_path / str(size), **NEWER_FAMILIES["qwen3-moe"] | shape)
        settings = {"model": str(model), "backend": runtime, "weights": weights, "cache_dir": str(tmp_path)}
        peaks.append(printed(start(code, settings=settings)))
    layer_bytes = experts * 3 * size * 64 * 4
    print(f"The peak grew by {(peaks[1] - peaks[0]) / layer_bytes:.2f} of a layer's experts in float32")
    assert peaks[1] - peaks[0] < layer_bytes
