"""Loads a library with MLC's interface, and its weights, once they are known to fit each other."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import tvm

from infermux.plugin import Device, ModelError, UnsupportedFeatureError
from infermux_mlc.cpu.memory import allocate
from infermux_mlc.devices.discovery import largest_buffer, turn_on, tvm_device
from infermux_mlc.devices.loading import REMEDY, refusing, require_cpu_features
from infermux_mlc.format.folder import Folder
from infermux_mlc.format.program import LONG
from infermux_mlc.format.shards import Record


@attrs.frozen(kw_only=True)
class Library:
    #: TVM's virtual machine, which holds the interface's functions.
    machine: Any
    metadata: Mapping[str, Any]
    #: The folder's, by name.
    tensors: Mapping[str, Any]
    device: Any


def load_library(path: Path, module: Any, folder: Folder, device: Device) -> Library:
    handle = tvm_device(device)
    with refusing(path, device):
        machine = tvm.runtime.vm.VirtualMachine(module, handle)
        metadata = json.loads(machine["_metadata"]())
    if (state := metadata.get("kv_state_kind", "kv_cache")) != "kv_cache":
        raise UnsupportedFeatureError(
            f"This model's state is '{state}', and the mlc backend drives only 'kv_cache'. "
            "Choose another model."
        )
    require_cpu_features(path, metadata.get("cpu_features", ()), device)
    if difference := next(_differences(metadata, folder), None):
        raise ModelError(
            f"{path} is for another model than mlc found in {folder.path}: {difference}. {REMEDY}"
        )
    records = list(folder.records.values())
    tensors = _in_main_memory(records) if device.kind == "cpu" else _on_gpu(records, device)
    by_name = dict(zip(folder.records, tensors, strict=True))
    return Library(machine=machine, metadata=metadata, tensors=by_name, device=handle)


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


def _in_main_memory(records: Sequence[Record]) -> list[Any]:
    tensors = []
    for record, memory in zip(records, allocate([*map(_bytes, records)]), strict=True):
        array = memory.view(record.dtype).reshape(record.shape)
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
    with turn_on(handle):
        return [tvm.runtime.tensor(np.asarray(record.read(), record.dtype), handle) for record in records]
