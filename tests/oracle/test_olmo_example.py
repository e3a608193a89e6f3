"""`examples/infermux-olmo`, which must be installed, on every runtime."""

import numpy as np
import peft
import pytest
import torch
import transformers
from infermux_olmo import OLMO2_EXAMPLES, OLMO3_EXAMPLE

import infermux
from infermux_conformance.seeding import write_family_checkpoint

RUNTIMES = ("onnxruntime", "openvino", "mlc")
IDS = np.random.default_rng(0).integers(65, 90, 100).tolist()
CHANGES = {"olmo2": OLMO2_EXAMPLES[1], "olmo3": OLMO3_EXAMPLE}


def expected_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].log_softmax(-1).numpy()


def actual_of(engine, **options):
    """A prompt, and then token by token."""
    session = engine.create_session(**options)
    rows = [session.next_logprobs(IDS[:90])]
    session.add_tokens(IDS[:90])
    for token in IDS[90:]:
        rows.append(session.next_logprobs([token]))
        session.add_tokens([token])
    return np.concatenate(rows)


@pytest.fixture(scope="module", params=CHANGES)
def olmo(request, tmp_path_factory):
    """The checkpoint, an adapter, and transformers' log-probabilities without and with it."""
    folder = write_family_checkpoint(tmp_path_factory.mktemp("olmo"), request.param, **CHANGES[request.param])
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    plain, adapter = expected_of(model), tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    model.save_pretrained(adapter)
    return folder, adapter, plain, expected_of(model)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_float32_with_and_without_an_adapter(olmo, backend):
    folder, adapter, plain, adapted = olmo
    assert np.abs(plain - adapted).max() > 0.1
    with infermux.load(folder, backend=backend, weights="float32", supported_lora_ranks=[4]) as engine:
        np.testing.assert_allclose(actual_of(engine), plain, atol=1e-3, rtol=0)
        np.testing.assert_allclose(actual_of(engine, lora_path=adapter), adapted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize("olmo", ["olmo3"], indirect=True)
@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.01), ("int4", 0.3)])
def test_quantised(olmo, backend, weights, limit):
    folder, _, plain, _ = olmo
    with infermux.load(folder, backend=backend, weights=weights) as engine:
        assert engine.info.weights == weights
        assert (np.exp(plain) * (plain - actual_of(engine))).sum(axis=-1).mean() < limit


def test_as_transformers_saves_them(olmo, tmp_path):
    folder, _, plain, _ = olmo
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    with infermux.load(tmp_path, backend="reference") as engine:
        np.testing.assert_allclose(actual_of(engine), plain, atol=1e-3, rtol=0)
