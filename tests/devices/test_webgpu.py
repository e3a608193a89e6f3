"""What the conformance suite leaves out of ONNX Runtime on a GPU. CUDA gets these same graphs and caches."""

from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from infermux import UnsupportedFeatureError
from infermux.loading.config import read_config
from infermux.loading.load import convert
from infermux.loading.registry import Registry
from infermux.plugin import Device
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.probes import Driver
from infermux_onnxruntime.devices import discovery as devices
from infermux_onnxruntime.devices import probe
from infermux_onnxruntime.devices.provider import CPU, OtherProvider
from infermux_onnxruntime.devices.webgpu import WebGpuProvider
from infermux_onnxruntime.runtime import ort

EXACT = 1e-6


@pytest.fixture
def ready_made(checkpoint, tmp_path):
    """A float32 ONNX model, made for the CPU."""
    settings = {"model": checkpoint, "backend": "onnxruntime", "weights": "float32", "cache_dir": tmp_path}
    return convert(read_config(None, settings), Registry.installed())[0]


@pytest.mark.parametrize(
    ("weights", "activations", "limit"),
    [
        ("float32", "default", EXACT),
        ("float16", "default", 0.001),
        ("float16", "float32", 0.001),
        ("int8", "default", 0.02),
        ("int8", "float32", 0.02),
        ("int4", "default", 0.5),
    ],
)
def test_each_type_with_a_tied_head_biases_and_padded_heads(
    webgpu, divergence, ids, tmp_path, weights, activations, limit
):
    model = write_checkpoint(tmp_path, tie_word_embeddings=True, attention_bias=True, head_dim=24)
    with webgpu(model=model, weights=weights, activation_data_type=activations) as engine:
        assert engine.info.weights == weights
        assert divergence(engine.create_session(), ids[:70], model) < limit


def test_activations_that_it_lacks(webgpu):
    with pytest.raises(UnsupportedFeatureError, match=r"'int8' .*webgpu.* default, float16, float32"):
        webgpu(activation_data_type="int8")


@pytest.mark.parametrize("in_place", [True, False])
def test_the_cache_stays_on_the_device_as_it_grows_forks_and_rewinds(
    webgpu, divergence, ids, monkeypatch, in_place
):
    monkeypatch.setattr(WebGpuProvider, "appends_in_place", in_place)
    with webgpu(weights="float32") as engine:
        session = engine.create_session()
        session.add_tokens(ids[:200])
        branch = session.clone()
        branch.rewind(50)
        assert divergence(branch, ids[300:310]) < EXACT
        assert divergence(session, ids[200:210]) < EXACT
        driver = Driver(engine)
        driver.feed(cache := driver.new_cache(), ids[:5])
        assert [value._is_webgpu_buffer for value in cache._values] == [True] * 4
        driver.close_all()


def test_engines_in_several_threads_share_the_device(webgpu, ids):
    def reply(start):
        with webgpu(weights="float32") as engine:
            session = engine.create_session()
            session.add_tokens(ids[start : start + 40])
            return session.clone().predict(max_new_tokens=30).token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply, range(6))) == list(map(reply, range(6)))


def test_the_probe_accepts_a_sound_provider():
    assert probe.long_steps_are_right(lambda model: ort.InferenceSession(model, providers=[CPU]))


def test_matmuls_without_a_kernel_are_refused_by_name(load, webgpu, ready_made):
    path = ready_made / "model.onnx"
    quantize_dynamic(path, path, ["MatMul"], extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    load(model=ready_made, device="cpu").close()
    with pytest.raises(UnsupportedFeatureError, match=r"on the CPU, not on webgpu: 9 \w*MatMul\w*\. Load"):
        webgpu(model=ready_made)


def test_attention_on_the_cpu_is_refused_by_name(webgpu, ready_made, monkeypatch):
    graph = onnx.load(ready_made / "model.onnx", load_external_data=False).graph
    names = "\n".join(node.name for node in graph.node if node.op_type == "GroupQueryAttention")
    session_options = ort.SessionOptions

    def without_attention():
        options = session_options()
        options.add_session_config_entry("ep.webgpuexecutionprovider.forceCpuNodeNames", names)
        return options

    monkeypatch.setattr(ort, "SessionOptions", without_attention)
    with pytest.raises(UnsupportedFeatureError, match=r"not on webgpu: 2 GroupQueryAttention\. Load"):
        webgpu(model=ready_made)


@pytest.mark.parametrize("runs_on", [WebGpuProvider.name, CPU])
def test_another_provider_takes_only_ready_made_models_under_the_same_check(
    load, webgpu, ready_made, divergence, ids, monkeypatch, runs_on
):
    webgpu().close()  # Registers the provider that stands in for it.
    found = next(found for found in ort.get_ep_devices() if found.ep_name == runs_on)
    other = OtherProvider(Device(name="other", kind="gpu"), found)
    monkeypatch.setattr(devices, "_other_providers", lambda: [other])
    with pytest.raises(UnsupportedFeatureError, match="not for other"):
        load(device="other")
    if runs_on == CPU:
        with pytest.raises(UnsupportedFeatureError, match="2 GroupQueryAttention, 9 MatMul"):
            load(model=ready_made, device="other")
    else:
        with load(model=ready_made, device="other", sequence_batch_size=16) as engine:
            assert divergence(engine.create_session(), ids[:40]) < EXACT


@pytest.mark.parametrize(
    ("family", "operation"),
    [("qwen3.5", "convolution"), ("qwen3-moe", "experts"), ("gemma4", "shared_attention")],
)
def test_an_operation_that_only_the_cpu_has_is_refused_by_name(webgpu, tmp_path, family, operation):
    with pytest.raises(UnsupportedFeatureError, match=f"the operation {operation}.*device='cpu'"):
        webgpu(model=write_checkpoint(tmp_path, **NEWER_FAMILIES[family]))
