"""Our compiler against the reference backend, on a model in which nothing is a round size."""

import numpy as np
import pytest
from mlc_rounding import logprobs_with_rounded_weights

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.probes import Driver

ODD = {"hidden_size": 72, "intermediate_size": 590, "num_attention_heads": 6, "num_key_value_heads": 2}
ODD |= {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
ODD |= {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
IDS = np.random.default_rng(0).integers(0, 256, 83).tolist()


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("mlc_device")


@pytest.fixture(scope="module")
def odd(tmp_path_factory, device):
    return write_checkpoint(tmp_path_factory.mktemp("odd"), head_dim=10 if device == "cpu" else 48, **ODD)


def pytest_generate_tests(metafunc):
    if "weights" in metafunc.fixturenames:
        # On the CPU, test_matmul.py has the others.
        others = [] if metafunc.config.getoption("mlc_device") == "cpu" else ["int8", "int4"]
        metafunc.parametrize("weights", ["float32", "float16", *others])


def test_a_model_of_odd_sizes(load, odd, device, weights, tmp_path):
    expected = logprobs_with_rounded_weights(odd, weights, IDS, tmp_path)
    tolerance = 0.02 if weights.startswith("int") else 0.002
    with load(odd, device=device, allow_emulation=True, weights=weights) as engine:
        assert engine.info.weights == weights
        np.testing.assert_allclose(engine.create_session().next_logprobs(IDS), expected, atol=tolerance)
        # A prompt, more of it over a shared prefix, and single tokens: each has kernels of its own.
        parent = engine.create_session()
        parent.add_tokens(IDS[:37])
        session = parent.clone()
        for end in (60, 61, 62):
            session.add_tokens(IDS[len(session.token_ids) : end])
            (step,) = session.predict(max_new_tokens=1, logprobs=5, ignore_eos=True).logprobs
            session.rewind(end)
            ids, values = zip(*step.top, strict=True)
            np.testing.assert_allclose(values, expected[end - 1, list(ids)], atol=tolerance)


@pytest.mark.parametrize(("cache_type", "most_kl"), [("float16", 1e-4), ("int8", 0.02)])
def test_a_narrower_cache_is_smaller_and_stays_close(load, odd, device, cache_type, most_kl, tmp_path):
    if device != "cpu":
        with pytest.raises(infermux.UnsupportedFeatureError, match="It has: default, float32"):
            load(odd, device=device, allow_emulation=True, kv_cache_type=cache_type)
        return
    expected = logprobs_with_rounded_weights(odd, "float32", IDS, tmp_path)
    with load(odd, weights="float32", kv_cache_type=cache_type) as engine:
        actual = engine.create_session().next_logprobs(IDS)
        head_bytes = 2 * 10 * 2 if cache_type == "float16" else 2 * (10 + 4)
        assert Driver(engine).info.cache_bytes_per_token == 2 * 2 * head_bytes
    assert 0 < (np.exp(expected) * (expected - actual)).sum(axis=-1).max() < most_kl
