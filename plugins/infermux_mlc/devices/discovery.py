"""Asks TVM what it can run on, and what to compile for."""

import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tvm

from infermux.plugin import Device
from infermux_mlc.devices import cuda, install
from infermux_mlc.format.job import Target

CPU = tvm.cpu()
_GPU_KINDS = ("cuda", "metal", "vulkan")
_DRIVERS = {
    "cuda": "Install NVIDIA's driver, and check it with nvidia-smi.",
    "metal": "It needs a Mac whose GPU is not hidden by a virtual machine.",
    "vulkan": "Install the GPU's Vulkan driver and the Vulkan loader, and check them with vulkaninfo.",
}
# With more, TVM's attention outgrows 32 KB of shared memory, which is all that some GPUs have.
_MOST_THREADS = 256
_SHARE_ALL_CORES = -3
_GPU_TURN = threading.Lock()


def find_devices() -> list[Device]:
    gpus = [_gpu(kind, index) for kind in _GPU_KINDS for index in _indices(kind)]
    cpu = Device(name="cpu", kind="cpu", description=tvm.target.codegen.llvm_get_system_cpu())
    return sorted([*gpus, cpu], key=lambda device: device.emulated)


def why_missing(family: str) -> str:
    if family == "gpu":
        return " ".join(map(why_missing, ["metal"] if sys.platform == "darwin" else ["cuda", "vulkan"]))
    if family not in _GPU_KINDS:
        return f"mlc runs on {', '.join(_GPU_KINDS)} and cpu."
    if family == "metal" and sys.platform != "darwin":
        return "Metal exists only on macOS. Use vulkan or cuda here."
    if _is_built_with(family):
        return f"TVM finds no such {family} device. {_DRIVERS[family]}"
    if family == "cuda":  # Its part of TVM does not load without CUDA's runtime and the driver.
        remedy = _DRIVERS[family] if cuda.load_runtime() else f"Run: {cuda.INSTALL}. {_DRIVERS[family]}"
        return f"TVM's CUDA runtime cannot load. {remedy}"
    return f"This TVM was built without {family}. {install.VULKAN_TVM}"


def tvm_device(device: Device) -> Any:
    kind, _, index = device.name.partition(":")
    return tvm.device(kind, int(index or 0))


def kind_of(device: Device) -> str:
    return device.name.partition(":")[0]


def target_of(device: Device) -> Target:
    host = tvm.target.Target.from_device("cpu")
    description = json.loads(str(host))
    features = tuple(sorted(map(str, tvm.target.codegen.llvm_get_cpu_features(host))))
    if device.kind == "cpu":
        return Target(device=description, host=description, cpu_features=features)
    limits = json.loads(str(tvm.target.Target.from_device(tvm_device(device))))
    if limits["kind"] != "cuda":
        threads = min(limits["max_threads_per_block"], _MOST_THREADS)
        limits |= {"max_num_threads": threads, "max_threads_per_block": threads}
    return Target(device=limits, host=description, cpu_features=features)


def largest_buffer(device: Device) -> int | None:
    """In bytes, where the device limits that."""
    is_vulkan = kind_of(device) == "vulkan"
    return int(_vulkan_property(tvm_device(device), "max_storage_buffer_range")) if is_vulkan else None


def turn_on(handle: Any) -> AbstractContextManager[None]:
    """Keeps other engines off the GPU until this work is done.

    TVM queues each thread's work apart, but has one pool of buffers, which takes them back while they are
    still queued.
    """
    return nullcontext() if handle == CPU else _gpu_turn(handle)


@contextmanager
def _gpu_turn(handle: Any) -> Iterator[None]:
    with _GPU_TURN:
        try:
            yield
        finally:
            handle.sync()


def use_threads(count: int) -> None:
    """Sizes the calling thread's own pool. Unpinned, or every engine would crowd onto the first cores."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else range(os.cpu_count() or 1)
    # The first call starts a thread for each listed core, and spare ones would spin. The second frees them
    # to run on any core.
    for length in (count, max(count, len(cores))):
        listed = itertools.islice(itertools.cycle(cores), length)
        tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, count, list(map(str, listed)))


def _is_built_with(kind: str) -> bool:
    return tvm.get_global_func(f"device_api.{kind}", allow_missing=True) is not None


def _indices(kind: str) -> list[int]:
    try:
        return list(itertools.takewhile(lambda index: tvm.device(kind, index).exist, itertools.count()))
    except RuntimeError:  # Vulkan raises where it has no driver.
        return []


def _gpu(kind: str, index: int) -> Device:
    handle = tvm.device(kind, index)
    return Device(
        name=f"{kind}:{index}" if index else kind,
        kind="gpu",
        description=handle.device_name or "",
        emulated=kind == "vulkan" and _vulkan_property(handle, "device_type") == "cpu",
    )


def _vulkan_property(handle: Any, name: str) -> Any:
    return tvm.get_global_func("device_api.vulkan.get_target_property")(handle, name)
