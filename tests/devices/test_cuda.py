"""As much of CUDA as runs without a GPU: a stand-in for NVIDIA's driver, and the plain runtime."""

import subprocess

import pytest

from infermux import DeviceUnavailableError, UnsupportedFeatureError
from infermux_onnxruntime.backend import OnnxRuntimeBackend
from infermux_onnxruntime.devices import cuda
from infermux_onnxruntime.runtime import ort

DRIVER = r"""
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 40 + index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Card %d", device); return 0; }
"""


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    """Where the driver is looked for, by a runtime that claims to have CUDA."""
    path = tmp_path / "libcuda.so"
    monkeypatch.setattr(cuda, "_DRIVER", str(path))
    monkeypatch.setattr(cuda, "_gpu_names", cuda._gpu_names.__wrapped__)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda.CudaProvider.name])
    return path


@pytest.fixture
def two_gpus(driver):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, "-xc", "-"], input=DRIVER, text=True, check=True)


def test_without_a_driver(load):
    with pytest.raises(DeviceUnavailableError, match=r"reports 0 GPUs\. Check it with nvidia-smi"):
        load(backend="onnxruntime", device="cuda")


def test_each_gpu_is_listed_by_its_name(two_gpus):
    listed = [(device.name, device.description) for device in OnnxRuntimeBackend().devices()]
    assert listed[1:3] == [("cuda", "Card 40"), ("cuda:1", "Card 41")]


@pytest.mark.parametrize("setting", ["weights", "activation_data_type"])
def test_float32_is_refused(two_gpus, load, setting):
    with pytest.raises(UnsupportedFeatureError, match=f"{setting}='float32' is not available.*float16"):
        load(device="cuda", **{setting: "float32"})


@pytest.mark.filterwarnings("ignore:Specified provider 'CUDAExecutionProvider' is not in available")
def test_a_provider_that_does_not_start_never_becomes_the_cpu(two_gpus, load):
    with pytest.raises(DeviceUnavailableError, match=r"cannot start on cuda:1.*onnxruntime-gpu\[cuda"):
        load(device="cuda:1")
