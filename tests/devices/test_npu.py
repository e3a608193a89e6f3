"""What the conformance suite leaves out of OpenVINO's NPU pipeline."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from infermux import ConfigError, ContextOverflowError, UnsupportedFeatureError
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.probes import spying
from infermux_openvino.decode import npu as npu_module
from infermux_openvino.runtime import ov


@pytest.mark.parametrize(("source", "weights"), [("optimum-intel", "int8"), ("checkpoint", "int4")])
def test_a_real_model_answers_over_two_turns(npu, source, weights):
    is_export = source == "optimum-intel"
    model = (
        Path(os.environ["VENDOR_EXPORTS"], "intel-int8")
        if is_export
        else "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    with npu(model=model, max_num_tokens=128) as engine:
        assert (engine.info.device, engine.info.emulated, engine.info.weights) == ("npu", True, weights)
        session = engine.create_session(temperature=0)
        for question, answer in (("What is the capital of France?", "Paris"), ("And of Spain?", "Madrid")):
            session.add_message("user", question)
            assert answer in session.predict(max_new_tokens=12).text


def test_the_default_weights_are_symmetric_int4_in_groups_of_128(npu, divergence, ids, tmp_path):
    model = write_checkpoint(tmp_path / "model", intermediate_size=256)
    with npu(model=model, cache_dir=tmp_path) as engine:
        assert divergence(engine.create_session(), ids[:40], model) < 0.5
    (path,) = tmp_path.glob("converted/*/openvino_model.xml")
    constants = [node for node in ov.Core().read_model(path).get_ops() if node.get_type_name() == "Constant"]
    assert not [node for node in constants if node.get_element_type() in (ov.Type.u4, ov.Type.u8)]
    assert [64, 2, 128] in [list(node.shape) for node in constants if node.get_element_type() == ov.Type.i4]


def test_each_turn_is_one_prefill_from_zero_and_then_single_tokens(npu, ids):
    with npu() as engine, spying(engine) as spy:
        session = engine.create_session()
        for _ in range(2):
            session.add_tokens(ids[:20])
            session.predict(max_new_tokens=3)
    assert spy.calls == [[20], [1], [1], [43], [1], [1]]


def test_a_lone_first_token_sees_nothing_of_the_last_sequence(npu, divergence, ids):
    with npu(weights="float16") as engine:
        session = engine.create_session()
        session.add_tokens(ids[:20])
        session.predict(max_new_tokens=3)
        assert divergence(engine.create_session(), ids[50:54]) < 0.001


def test_sessions_take_turns_on_the_one_cache(npu, ids):
    with npu(weights="float16") as engine:

        def reply(start):
            session = engine.create_session()
            session.add_tokens(ids[start : start + 30])
            return session.predict(max_new_tokens=20).token_ids

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(reply, range(3))) == list(map(reply, range(3)))


@pytest.mark.parametrize(("wanted", "capacity"), [(None, 2048), (1100, 1100), (50, 50)])
def test_the_reserved_cache_can_be_filled(npu, divergence, ids, tmp_path, wanted, capacity):
    model = write_checkpoint(tmp_path, max_position_embeddings=8192)
    with npu(model=model, weights="float16", max_num_tokens=wanted) as engine:
        assert engine.info.max_num_tokens == capacity
        session = engine.create_session()
        session.add_tokens((ids * 2)[: capacity - 4])
        assert divergence(session, ids[:4], model) < 0.001
        with pytest.raises(ContextOverflowError):
            session.add_tokens(ids[:5])


def test_more_than_the_window_is_refused(npu):
    with pytest.raises(ConfigError, match="the model's window holds 512"):
        npu(max_num_tokens=513)


def test_the_compiled_model_is_kept(npu, divergence, ids, tmp_path):
    kept = []
    for _ in range(2):
        with npu(weights="int8", cache_dir=tmp_path) as engine:
            assert divergence(engine.create_session(), ids[:20]) < 0.02
        kept.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.blob")})
    assert kept[0]
    assert kept[0] == kept[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "float32"}, "computes in float16"),
        ({"activation_data_type": "int8"}, "It has: default, float16"),
        ({"backends": {"openvino": {"attention": "paged"}}}, "cannot page"),
    ],
)
def test_settings_that_it_cannot_honour(npu, settings, message):
    with pytest.raises(UnsupportedFeatureError, match=message):
        npu(**settings)


@pytest.mark.parametrize(
    ("family", "ranks", "message"),
    [("llama3", [4], "supported_lora_ranks"), ("phi4", [], "LongRoPE"), ("smolvlm", [], "images")],
)
def test_inputs_that_the_pipeline_lacks_are_refused_by_name(npu, tmp_path, family, ranks, message):
    with pytest.raises(UnsupportedFeatureError, match=message):
        npu(model=write_checkpoint(tmp_path, **FAMILIES[family]), supported_lora_ranks=ranks)


@pytest.mark.parametrize(
    ("family", "operation"),
    [("lfm2", "convolution"), ("qwen3-moe", "experts"), ("gemma4", "shared_attention")],
)
def test_operations_that_the_pipeline_lacks_are_refused_by_name(npu, tmp_path, family, operation):
    with pytest.raises(
        UnsupportedFeatureError, match=f"operation {operation}, which openvino lacks on an NPU"
    ):
        npu(model=write_checkpoint(tmp_path, **NEWER_FAMILIES[family]))


def test_rotary_angles_are_not_left_to_float16(npu, divergence, ids, tmp_path, monkeypatch):
    """The emulation computes in float32, so it is the graph that must show it."""
    kinds, compile_model = set(), npu_module.compile_model

    def watched(core, model, *rest):
        kinds.update(node.get_type_name() for node in model.get_ops())
        return compile_model(core, model, *rest)

    monkeypatch.setattr(npu_module, "compile_model", watched)
    model = write_checkpoint(tmp_path, **FAMILIES["qwen3-yarn"])
    with npu(model=model, weights="float16") as engine:
        assert divergence(engine.create_session(), ids[:40], model) < 0.001
    assert "Gather" in kinds
    assert not kinds & {"Sin", "Cos"}


def test_a_width_that_would_crash_the_pipeline_is_refused(npu, tmp_path):
    model = write_checkpoint(tmp_path, intermediate_size=100)
    with pytest.raises(UnsupportedFeatureError, match="width 100"):
        npu(model=model)
    npu(model=model, weights="float16").close()
