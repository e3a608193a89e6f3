"""Each family, written by llama.cpp's converter, gives the logits of its checkpoint and of llama.cpp."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import infermux
from infermux_conformance import checks
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.variants import Variant

ALL = FAMILIES | NEWER_FAMILIES
MAMBA = {"mamba_n_groups": 2, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_head": 32, "mamba_d_state": 16}


def case(family, architecture=None, **changes):
    """`changes` take out what a GGUF file cannot say."""
    return architecture, ALL[family] | changes


CASES = {
    "llama3": case("llama3"),
    "llama3-fused": case("llama3", attention_bias=True),
    "mistral": case("mistral", sliding_window=None),
    "ministral3": case("ministral3"),
    "qwen2": case("qwen2", use_sliding_window=False),
    "qwen3": case("qwen3"),
    "qwen3-yarn": case("qwen3-yarn"),
    "phi-mini": case("phi3", sliding_window=512, original_max_position_embeddings=512),
    "phi4": case("phi4", sliding_window=512),
    "gemma3": case("gemma3", query_pre_attn_scalar=32, sliding_window_pattern=6, num_hidden_layers=6),
    "smollm3": case("smollm3", no_rope_layer_interval=4, num_hidden_layers=4),
    "granite3": case("granite3"),
    "granite4": case("granite4", num_experts_per_tok=0, **MAMBA),
    "granite4-hybrid": case("granite4-hybrid", "GraniteMoeHybridForCausalLM", num_experts_per_tok=2, **MAMBA),
    "granite4-hybrid-dense": case(
        "granite4-hybrid",
        "GraniteMoeHybridForCausalLM",
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=128,
        **MAMBA,
    ),
    "qwen3-moe": case("qwen3-moe", "Qwen3MoeForCausalLM", norm_topk_prob=True),
    "qwen3.5": case("qwen3.5", "Qwen3_5ForCausalLM", linear_key_head_dim=32),
    "qwen3.5-moe": case("qwen3.5-moe", "Qwen3_5MoeForCausalLM", linear_key_head_dim=32),
    "qwen3.5-moe-fused": case("qwen3.5-moe", "Qwen3_5MoeForCausalLM", linear_key_head_dim=32),
    "gemma4": case("gemma4", "Gemma4ForCausalLM"),
    "gemma4-moe": case("gemma4-moe", "Gemma4ForCausalLM"),
    "lfm2": case("lfm2", "Lfm2ForCausalLM", conv_bias=False),
    "lfm3": case("lfm3", "Lfm3ForCausalLM"),
    "gpt-oss": case("gpt-oss", "GptOssForCausalLM", swiglu_limit=7.0),
}
# Past the sliding windows, and past LongRoPE's short context.
IDS = np.random.default_rng(0).integers(256, size=60).tolist()


@pytest.fixture(scope="module")
def converted(source, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    rows = {"vocab_size_per_layer_input": json.loads((checkpoint / "config.json").read_bytes())["vocab_size"]}
    for name, (architecture, changes) in CASES.items():
        config = write_checkpoint(folder / name, **changes | rows) / "config.json"
        # The converter asks every Granite 4 for its Mamba heads, even one without such layers.
        more = {"mamba_n_heads": 4} | ({"architectures": [architecture]} if architecture else {})
        config.write_text(json.dumps(json.loads(config.read_bytes()) | more))
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, source, *(folder / name for name in CASES)], check=True)
    return folder


def tolerance(name):
    return 0.03 if name.startswith("gemma") else 0.001  # llama.cpp looks GELU up in a table of float16.


def logprobs(model, backend):
    with infermux.load(model, backend=backend) as engine:
        return engine.create_session().next_logprobs(IDS)


@pytest.mark.parametrize("name", CASES)
def test_it_is_its_checkpoint(converted, name):
    expected = logprobs(converted / name, "reference")
    assert np.abs(logprobs(converted / f"{name}.gguf", "reference") - expected).max() < 1e-3


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_agrees(converted, name):
    file = converted / f"{name}.gguf"
    assert np.abs(logprobs(file, "llamacpp") - logprobs(file, "reference")).max() < tolerance(name)


@pytest.mark.parametrize("name", ["gemma4", "granite4-hybrid", "qwen3.5", "lfm2", "lfm3"])
def test_llama_cpp_forks_and_goes_back(converted, name):
    """The conformance suite's checks, on the models that the plugin cannot write for it."""
    engine = infermux.load(converted / f"{name}.gguf", backend="llamacpp")
    with closing(Variant(engine, converted / name, tolerance=tolerance(name))) as variant:
        assert bool(variant.info.state_bytes) == (name != "gemma4")
        checks.check_plain(variant)
        checks.check_snapshots(variant)
        checks.check_random_calls(variant, 40)
