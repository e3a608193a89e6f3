"""transformers is the oracle of the `reference` backend, which is the oracle of the rest."""

import numpy as np
import pytest
import torch
import transformers

import infermux
from infermux_conformance.checkpoint import write_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_dim": 8, "num_key_value_heads": 4, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ],
)
def test_logits(tmp_path, changes):
    folder, ids = (
        write_checkpoint(tmp_path, **changes),
        np.random.default_rng(0).integers(70, 90, 100).tolist(),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1).detach().numpy()
    with infermux.load(folder, backend="reference") as engine:
        np.testing.assert_allclose(engine.create_session().next_logprobs(ids), expected, atol=1e-3)


def test_text_streamer_under_generate(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    pieces, inputs = [], tokenizer("Hello world", return_tensors="pt")
    streamer = infermux.TextStreamer(tokenizer, callback_function=pieces.append)
    output = model.generate(**inputs, max_new_tokens=20, streamer=streamer)
    assert pieces[0] == "Hello world"
    assert "".join(pieces) == tokenizer.decode(output[0], skip_special_tokens=True)
