"""Reading `config.json`. That the result is transformers' is tested in tests/oracle."""

import json

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux.contract.backend import Catalog
from infermux.contract.model.graph import Project
from infermux.models.describing import describe_model
from infermux.models.graph.lowering import lower
from infermux.models.graph.replay import GraphArchitecture
from infermux.models.rope import long_context_after
from infermux.plugin import require_convertible
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES, SHORT_CONTEXT
from infermux_reference.operations import NumpyOperations

LONGROPE = FAMILIES["phi4"]["rope_scaling"]


def config_of(folder, family):
    return json.loads((write_checkpoint(folder, **FAMILIES[family]) / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "mish"}, "'mish'"),
        ("granite3", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("granite4", {"layer_types": ["attention", "chunked"]}, "'chunked'"),
        ("qwen3-yarn", {"rope_scaling": {"type": "yarn", "extrapolation_factor": 2}}, "extrapolation_factor"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "under a layer type"),
        ("gemma3", {"sliding_window_pattern": 0}, "sliding_window_pattern is 0"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "each of 2 layers"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window"),
        ("qwen3", {"model_type": "rwkv"}, "rwkv.*converted are gemma3"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "layer_types"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("mistral", {"num_key_value_heads": 3}, "cannot share"),
        ("mistral", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("mistral", {"rope_theta": 0}, "malformed"),
        ("mistral", {"rope_theta": float("nan")}, "rope"),
        ("mistral", {"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ("mistral", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("phi4", {"rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "long_factor.*6 positive"),
        ("phi4", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("smolvlm", {"text_config": {"qk_layer_norms": True}}, "qk_layer_norms"),
        ("smolvlm", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_field_that_is_not_handled_is_refused_by_name(tmp_path, family, changes, words):
    with pytest.raises(infermux.ModelError, match=words):
        require_convertible("model", config_of(tmp_path, family) | changes, "")


def test_a_tensor_that_the_config_has_no_use_for_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("rotary_emb.inv_freq", "sinks"):
        tensors[f"model.layers.0.self_attn.{name}"] = tensors["model.norm.weight"].copy()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(infermux.ModelError, match=r"self_attn\.sinks.*no use"):
        infermux.load(folder, backend="reference")


def test_only_longrope_has_a_long_context(tmp_path):
    found = {family: long_context_after(config_of(tmp_path, family)) for family in FAMILIES}
    assert {family: n for family, n in found.items() if n} == dict.fromkeys(
        ["phi4", "smolvlm-phi4"], SHORT_CONTEXT
    )
    assert long_context_after({}) is None


def test_a_window_as_wide_as_the_model_costs_nothing(tmp_path, monkeypatch):
    windows, attention = [], NumpyOperations.attention
    monkeypatch.setattr(NumpyOperations, "attention", lambda *a: windows.append(a[2].window) or attention(*a))
    folder = write_checkpoint(tmp_path, **FAMILIES["phi3"] | {"sliding_window": 262_144})
    infermux.load(folder, backend="reference").close()
    assert windows == [None, None]


@pytest.mark.parametrize(("hidden", "layers", "kv_heads"), [(576, 30, 3), (4096, 32, 64), (2048, 16, 8)])
def test_int4_keeps_the_same_share_of_any_model_at_8_bits(tmp_path, hidden, layers, kv_heads):
    shape = {"hidden_size": hidden, "intermediate_size": hidden * 3, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": kv_heads}
    model = lower(describe_model("model", config_of(tmp_path, "llama3") | shape | heads, Catalog()))
    *matrices, head = (x.operation for x in model.logits.history() if isinstance(x.operation, Project))
    kept = {matrix.modules[0].name: np.prod(matrix.shape) for matrix in matrices if matrix.sensitive}
    assert 0.15 < sum(kept.values()) / sum(np.prod(matrix.shape) for matrix in matrices) <= 0.17
    assert {f"model.layers.{layers - 1}.mlp.down_proj", f"model.layers.{layers // 2}.self_attn.q_proj"} <= {
        *kept
    }
    assert head.sensitive


@pytest.mark.parametrize("family", FAMILIES)
def test_spreading_changes_no_result(tmp_path, family, monkeypatch):
    def logprobs():
        with infermux.load(folder, backend="reference") as engine:
            return engine.create_session().next_logprobs(range(40, 100))

    def build_spread(architecture, operations):
        spread.append(architecture.spread())
        return build(spread[0] or architecture, operations)

    folder, build, spread = write_checkpoint(tmp_path, **FAMILIES[family]), GraphArchitecture.build, []
    expected = logprobs()
    monkeypatch.setattr(GraphArchitecture, "build", build_spread)
    np.testing.assert_allclose(logprobs(), expected, atol=0.001)
    assert (spread[0] is None) == family.startswith(("gemma", "smolvlm"))


def test_only_the_largest_lora_rank_decides_the_conversion(checkpoint, tmp_path):
    def entries(ranks):
        with infermux.load(
            checkpoint, backend="openvino", cache_dir=tmp_path, supported_lora_ranks=ranks
        ) as e:
            assert (infermux.Feature.LORA in e.info.features) == bool(ranks)
        return len(list(tmp_path.glob("converted/*/tokenizer.json")))

    assert [entries(ranks) for ranks in ([], [4], [2, 4], [8])] == [1, 2, 2, 3]
