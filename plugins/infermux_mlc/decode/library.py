"""Loads a model library and its weights, once they are known to fit each other and the device."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import tvm

from infermux.plugin import Device, ModelError, UnsupportedFeatureError
from infermux_mlc.devices.discovery import kind_of, largest_buffer, target_of, tvm_device
from infermux_mlc.format.folder import Folder
from infermux_mlc.format.program import LONG
from infermux_mlc.format.shards import Record

_GPU_KINDS = {"cuda", "metal", "vulkan", "opencl", "rocm", "hip", "webgpu"}
_ALIGNMENT = 64
_REMEDY = "Give the right library as model_lib, or leave that unset to compile one."


@attrs.frozen(kw_only=True)
class Library:
    #: TVM's virtual machine, which holds the interface's functions.
    machine: Any
    metadata: Mapping[str, Any]
    #: The folder's, by name.
    tensors: Mapping[str, Any]
    device: Any


def require_loadable(path: Path) -> None:
    """Try a user's file in another process: the system's loader dies on a truncated one."""
    if not path.is_file():
        raise ModelError(f"model_lib '{path}' is not a file, so mlc cannot load it. {_REMEDY}")
    probe = [sys.executable, "-I", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(path)]
    # It may well fail to find TVM's symbols there. Only a signal matters.
    if subprocess.run(probe, capture_output=True, check=False).returncode < 0:
        raise ModelError(f"model_lib '{path}' is truncated or damaged, so mlc cannot load it. {_REMEDY}")


def load_library(path: Path, folder: Folder, device: Device) -> Library:
    handle = tvm_device(device)
    try:
        module = tvm.runtime.load_module(str(path))
        if (built_for := next(_gpu_kinds(module), "cpu")) != kind_of(device):
            raise ModelError(f"{path} was compiled for {built_for}, and mlc is on {device.name}. {_REMEDY}")
        machine = tvm.runtime.vm.VirtualMachine(module, handle)
        metadata = json.loads(machine["_metadata"]())
    except (RuntimeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"mlc cannot load {path} on {device.name}. It may be for another device or another version of "
            f"TVM, or no model library at all. {_REMEDY} TVM said: {error}"
        ) from error
    if (state := metadata.get("kv_state_kind", "kv_cache")) != "kv_cache":
        raise UnsupportedFeatureError(
            f"This model's state is '{state}', and the mlc backend drives only 'kv_cache'. "
            "Choose another model."
        )
    if lacking := set(metadata.get("cpu_features", ())) - set(target_of(device).cpu_features):
        raise ModelError(
            f"{path} needs a CPU with {', '.join(sorted(lacking))}, unlike mlc's here. {_REMEDY}"
        )
    if difference := next(_differences(metadata, folder), None):
        raise ModelError(
            f"{path} is for another model than mlc found in {folder.path}: {difference}. {_REMEDY}"
        )
    records = list(folder.records.values())
    tensors = in_main_memory(records) if device.kind == "cpu" else _on_gpu(records, device)
    by_name = dict(zip(folder.records, tensors, strict=True))
    return Library(machine=machine, metadata=metadata, tensors=by_name, device=handle)


def _gpu_kinds(module: Any) -> Iterator[str]:
    if module.kind in _GPU_KINDS:
        yield module.kind
    for imported in module.imports:
        yield from _gpu_kinds(imported)


def _differences(metadata: Mapping[str, Any], folder: Folder) -> Iterator[str]:
    for key in ("model_type", "quantization"):
        if key in metadata and metadata[key] != folder.config.get(key):
            yield f"its {key} is {metadata[key]}, not {folder.config.get(key)}"
    stored = [parameter for parameter in metadata["params"] if not parameter.get("from_adapter")]
    for parameter in stored:
        name, shape, dtype = parameter["name"], parameter["shape"], parameter["dtype"]
        if (record := folder.records.get(name)) is None:
            yield f"it takes {name}, which the folder lacks"
        elif dtype != record.dtype or not _fits(shape, record.shape):
            yield f"it takes {name} as {dtype} {shape}, not {record.dtype} {list(record.shape)}"
    if unused := {name.removesuffix(LONG) for name in folder.records} - {part["name"] for part in stored}:
        yield f"it does not take {min(unused)}"
    if metadata.get("program") != (folder.program.digest if folder.program else None):
        yield "their weights agree in shape, but not what is computed with them"


def _fits(wanted: Sequence[int | str], shape: Sequence[int]) -> bool:
    """A wanted extent may be open: a name such as `vocab_size`, or -1."""
    return len(wanted) == len(shape) and all(
        isinstance(a, str) or a in (-1, b) for a, b in zip(wanted, shape, strict=True)
    )


def _bytes(record: Record) -> int:
    return math.prod(record.shape) * np.dtype(record.dtype).itemsize


def in_main_memory(records: Sequence[Record]) -> list[Any]:
    """In one allocation, for which NumPy asks for huge pages: decoding reads all of it for every token."""
    starts = list(
        accumulate((-(-_bytes(record) // _ALIGNMENT) * _ALIGNMENT for record in records), initial=0)
    )
    memory = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :]
    tensors = []
    for record, start in zip(records, starts, strict=False):
        array = memory[start : start + _bytes(record)].view(record.dtype).reshape(record.shape)
        array[...] = record.read()
        # NumPy cannot share the types that it only knows through ml_dtypes.
        tensors.append(
            tvm.runtime.from_dlpack(array) if array.dtype.isbuiltin == 1 else tvm.runtime.tensor(array)
        )
    return tensors


def _on_gpu(records: Sequence[Record], device: Device) -> list[Any]:
    largest, limit = max(map(_bytes, records)), largest_buffer(device)
    if limit is not None and largest > limit:
        raise UnsupportedFeatureError(
            f"This model has a tensor of {largest} bytes, and mlc's {device.name} takes {limit} in one "
            "buffer. Use narrower weights, or another device."
        )
    handle = tvm_device(device)
    return [tvm.runtime.tensor(np.asarray(record.read(), record.dtype), handle) for record in records]
