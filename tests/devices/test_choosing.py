"""What is listed, picked and refused where the devices can only be emulated."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from infermux import DeviceUnavailableError
from infermux_onnxruntime.backend import OnnxRuntimeBackend
from infermux_onnxruntime.devices import webgpu as webgpu_module
from infermux_onnxruntime.runtime import ort
from infermux_openvino.devices import discovery as openvino_devices

EMULATED = [("onnxruntime", "webgpu"), ("onnxruntime", "gpu"), ("openvino", "npu"), ("auto", "npu")]


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def hardware(kind, **metadata):
    kind = getattr(ort.OrtHardwareDeviceType, kind)
    return SimpleNamespace(type=kind, vendor="Intel", vendor_id=0x8086, device_id=0x56A0, metadata=metadata)


@pytest.mark.parametrize(("backend", "device"), EMULATED)
def test_an_emulated_device_is_refused_with_the_cause(load, backend, device):
    with pytest.raises(
        DeviceUnavailableError, match=r"emulated on the CPU .*finds no [GN]PU.*allow_emulation"
    ):
        load(backend=backend, device=device)


@pytest.mark.parametrize(
    ("backend", "device", "remedy"),
    [
        ("onnxruntime", "cuda", r'pip uninstall -y onnxruntime && pip install "onnxruntime-gpu\['),
        ("onnxruntime", "coreml", "Use webgpu"),
        ("openvino", "gpu", "OpenCL driver"),
    ],
)
def test_a_missing_device_is_refused_with_the_remedy(load, backend, device, remedy):
    with pytest.raises(DeviceUnavailableError, match=remedy):
        load(backend=backend, device=device, allow_emulation=True)


def test_webgpu_without_its_extra(webgpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    with pytest.raises(DeviceUnavailableError, match="pip install onnxruntime-ep-webgpu"):
        webgpu()


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "openvino"])
@pytest.mark.parametrize("allow_emulation", [False, True])
def test_auto_never_picks_an_emulated_device(load, backend, allow_emulation):
    with load(backend=backend, allow_emulation=allow_emulation) as engine:
        assert (engine.info.device, engine.info.emulated) == ("cpu", False)


def test_targets_move_on(load):
    pairs = [("onnxruntime", "cuda"), ("onnxruntime", "webgpu"), ("openvino", "npu"), ("openvino", "cpu")]
    with load(targets=[{"backend": backend, "device": device} for backend, device in pairs]) as engine:
        assert (engine.info.backend, engine.info.device) == pairs[-1]
        cuda, webgpu, npu = engine.info.skipped
    assert "no CUDA" in cuda
    assert "finds no GPU" in webgpu
    assert "finds no NPU" in npu


def test_a_gpu_with_only_a_software_driver_counts_as_emulated(webgpu, monkeypatch):
    webgpu().close()  # Registers the provider, as the GPU would have let it.
    monkeypatch.setattr(webgpu_module, "get_hardware_devices", lambda: [hardware("GPU")])
    assert OnnxRuntimeBackend().devices()[1].description == "Intel GPU 8086:56a0"
    with pytest.raises(DeviceUnavailableError, match="Vulkan has only llvmpipe"):
        webgpu(allow_emulation=False)
    with webgpu() as engine:
        assert engine.info.emulated


def test_webgpu_without_a_driver(checkpoint, cache_dir):
    flags = ["-m", checkpoint, "--cache-dir", cache_dir, "--device", "webgpu", "--allow-emulation"]
    done = python("-m", "infermux", "run", "Hello", *flags, VK_ICD_FILENAMES=str(cache_dir / "none.json"))
    assert done.returncode
    assert "Vulkan has no device" in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr


def test_a_cpu_load_is_silent_and_loads_no_gpu_library(checkpoint, cache_dir):
    code = (
        "import infermux, psutil, sys\n"
        "with infermux.load(sys.argv[1], cache_dir=sys.argv[2]):\n"
        "    print(*(mapping.path for mapping in psutil.Process().memory_maps()))"
    )
    done = python("-c", code, checkpoint, cache_dir)
    assert (done.returncode, done.stderr) == (0, "")
    assert "onnxruntime_pybind11_state" in done.stdout
    assert "providers_webgpu" not in done.stdout
    assert "libvulkan" not in done.stdout


def test_the_listing_has_devices_and_spots_clashing_distributions(checkpoint, tmp_path):
    def listing():
        done = python("-m", "infermux", "backends", "--json", "-m", checkpoint, PYTHONPATH=str(tmp_path))
        assert (done.returncode, done.stderr) == (0, "")
        return {backend["name"]: backend for backend in json.loads(done.stdout)["backends"]}

    backends = listing()
    for name, device in (("onnxruntime", "webgpu"), ("openvino", "npu")):
        assert [(d["name"], d["emulated"]) for d in backends[name]["devices"]] == [
            ("cpu", False),
            (device, True),
        ]
    assert not backends["onnxruntime"]["notes"]
    (info := tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1.32.0\n")
    (note,) = listing()["onnxruntime"]["notes"]
    assert 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu"' in note


def test_other_providers_are_listed_by_their_hardware(monkeypatch):
    found = [
        SimpleNamespace(ep_name="DmlExecutionProvider", device=hardware("GPU", Description="Arc A770")),
        SimpleNamespace(ep_name="DmlExecutionProvider", device=hardware("GPU", Description="Iris Xe")),
        SimpleNamespace(ep_name="OpenVINOExecutionProvider", device=hardware("CPU")),
        SimpleNamespace(ep_name="OpenVINOExecutionProvider", device=hardware("NPU", Description="AI Boost")),
        SimpleNamespace(ep_name="CoreMLExecutionProvider", device=hardware("NPU")),
    ]
    monkeypatch.setattr(ort, "get_ep_devices", lambda: found)
    assert [(d.name, d.kind, d.description) for d in OnnxRuntimeBackend().devices()[2:]] == [
        ("dml", "gpu", "Arc A770"),
        ("dml:1", "gpu", "Iris Xe"),
        ("openvino", "npu", "AI Boost"),
    ]


def test_openvino_lists_each_device_by_its_name(monkeypatch):
    properties = {
        "AVAILABLE_DEVICES": {"CPU": [""], "GPU": ["0", "1"], "NPU": ["4000"]},
        "FULL_DEVICE_NAME": {"CPU": "Ultra 7 ", "GPU.0": "Iris Xe", "GPU.1": "Arc A770", "NPU": "AI Boost"},
    }
    core = SimpleNamespace(get_property=lambda device, name: properties[name][device])
    monkeypatch.setattr(openvino_devices, "shared_core", lambda: core)
    found = openvino_devices.find_devices.__wrapped__()
    assert [(d.name, d.description, d.emulated, own_name) for d, own_name in found.items()] == [
        ("cpu", "Ultra 7", False, "CPU"),
        ("gpu", "Iris Xe", False, "GPU.0"),
        ("gpu:1", "Arc A770", False, "GPU.1"),
        ("npu", "AI Boost", False, "NPU"),
    ]
