"""The first release's example plugins, unchanged. They need PyTorch, so pytest runs this only when named."""

import pytest
import torch
import transformers

import infermux
from infermux_conformance.checkpoint import write_checkpoint

PROMPT = "The capital of"


@pytest.fixture(scope="module", autouse=True)
def _installed(release, install):
    """Ahead of today's copies, if those are installed too."""
    for name in ("torch", "textonly"):
        install(release / f"examples/infermux-{name}", **{name: f"infermux_{name}"})


@pytest.fixture(scope="module", params=["llama", "gpt_neox"])
def folder(request, tmp_path_factory):
    """infermux has no family for the second."""
    folder = write_checkpoint(tmp_path_factory.mktemp(request.param))
    if request.param != "llama":
        llama = transformers.AutoConfig.from_pretrained(folder).to_dict()
        keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        config = transformers.GPTNeoXConfig(**{key: llama[key] for key in (*keys, "eos_token_id")})
        torch.manual_seed(0)
        model = transformers.GPTNeoXForCausalLM(config)
        with torch.no_grad():  # It says only letters, so that its reply is whole characters.
            model.get_output_embeddings().weight[[*range(65), *range(90, config.vocab_size)]] = 0
        model.save_pretrained(folder)
        with pytest.raises(infermux.ModelError, match="gpt_neox"):
            infermux.load(folder, backend="reference")
    return folder


@pytest.mark.parametrize("backend", ["torch", "textonly"])
def test_transformers_greedy_reply(release, folder, backend):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=8)
    with infermux.load(folder, backend=backend) as engine:
        session = engine.create_session(temperature=0)
        session.add_query_chunk(PROMPT)
        reply = session.predict(max_new_tokens=8)
    assert __import__(f"infermux_{backend}").__file__.startswith(str(release))
    assert reply.text == tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) != ""
