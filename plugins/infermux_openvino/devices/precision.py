"""What a model's weights are, and the arithmetic that OpenVINO is told to use for them."""

from collections import Counter
from math import prod
from typing import Any

from infermux.plugin import (
    Device,
    LoadRequest,
    UnsupportedFeatureError,
    choose_kv_cache_type,
    require_activations,
)
from infermux_openvino.convert.spreading import IS_SPREAD, STREAM_IS_SPREAD
from infermux_openvino.convert.stored_blocks import BLOCK_SIZE, HAS_STORED_BLOCKS
from infermux_openvino.devices.discovery import find_devices, is_arm
from infermux_openvino.runtime import ov, shared_core, type_name

_PRECISION = "INFERENCE_PRECISION_HINT"
_ACTIVATION_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_WHOLE_ROWS = str(2**64 - 1)  # The only size of group with which OpenVINO uses Arm's integer kernels.
_RECURRENCES = ("GatedDeltaNet", "SelectiveSSM", "Loop")
_CACHE_TYPES = {"float32": ov.Type.f32, "float16": ov.Type.f16, "int8": ov.Type.u8}


def weights_of(model: ov.Model) -> str:
    sizes: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and len(node.shape) > 1:
            sizes[type_name(node.get_element_type())] += prod(node.shape)
    # An int4 model keeps some matrices, often the largest, at 8 bits.
    return "int4" if sizes["int4"] else max(sizes, key=sizes.__getitem__)


def require_precision(request: LoadRequest, weights: str) -> None:
    """Refuse `weights`, or the request's activations, where its device cannot compute in them."""
    if request.device.kind == "npu":
        if weights == "float32":
            raise UnsupportedFeatureError(
                "float32 weights are not available on openvino (npu), which computes in float16. Convert or "
                "export the model with 'int4', 'int8' or 'float16' weights."
            )
        require_activations(request, weights, ("float16",))
        return
    available = ["float32"]
    if weights != "float32" and _has_float16(request.device):
        available.append("float16")
    # A GPU decides for each matrix itself. Arm's kernels need signed weights, which our int4 has not.
    if request.device.kind == "cpu" and weights in (("int8",) if is_arm() else ("int8", "int4")):
        available.append("int8")
    require_activations(request, weights, tuple(available))


def precision_properties(request: LoadRequest, model: ov.Model, weights: str) -> dict[str, Any]:
    if request.device.kind == "npu":  # It has no choice.
        return {}
    cache = {"KV_CACHE_PRECISION": _CACHE_TYPES[_cache_type(request, weights)]}
    if weights == "float32":
        exact = cache | {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: 0}
        return exact | {"EXECUTION_MODE_HINT": ov.properties.hint.ExecutionMode.ACCURACY}
    # Arithmetic in 16 bits would set the cache's type too, and round away a recurrent state's slow decay.
    overridden = ("float32",) if is_arm() else ("float32", "float16")
    needs_float32 = request.settings.kv_cache_type in overridden or _is_recurrent(model)
    base = {_PRECISION: ov.Type.f32} if needs_float32 and request.device.kind == "cpu" else {}
    arithmetic = {
        "default": base | _default_arithmetic(request.device, model, weights),
        "float32": {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: 0},
        "float16": {_PRECISION: ov.Type.f16, _ACTIVATION_GROUP: 0},
        "int8": {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: _WHOLE_ROWS if is_arm() else 32},
    }
    return cache | arithmetic[request.settings.activation_data_type]


def _cache_type(request: LoadRequest, weights: str) -> str:
    """OpenVINO's own default of 8 bits loses accuracy, and is no faster."""
    default = "float32" if weights == "float32" else "float16"
    return choose_kv_cache_type(
        request, (default, *_CACHE_TYPES) if request.device.kind == "cpu" else (default,)
    )


def _default_arithmetic(device: Device, model: ov.Model, weights: str) -> dict[str, Any]:
    """OpenVINO's own choice, unless a known better one exists.

    A CPU without float16 has no matrix unit either, so its bfloat16 only costs accuracy. That accuracy is
    better spent on larger groups of activations, which prefill faster.
    """
    if device.kind != "cpu" or _has_float16(device):
        return {}
    if model.has_rt_info(HAS_STORED_BLOCKS):  # A group of activations cannot span two of the weights'.
        return {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: BLOCK_SIZE}
    if weights == "int8" and model.has_rt_info(IS_SPREAD):
        return {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: _largest_group(model)}
    return {_PRECISION: ov.Type.f32} if weights == "float16" else {}


def _largest_group(model: ov.Model) -> int:
    """Of activations that share a scale. A spread stream bears larger ones, where they divide every row."""
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    fits = all(node.shape[-1] % 128 == 0 for node in constants if node.get_element_type() == ov.Type.i8)
    return 128 if fits and model.has_rt_info(STREAM_IS_SPREAD) else 64


def _is_recurrent(model: ov.Model) -> bool:
    return any(node.get_type_name().endswith(_RECURRENCES) for node in model.get_ops())


def _has_float16(device: Device) -> bool:
    return "FP16" in shared_core().get_property(find_devices()[device], "OPTIMIZATION_CAPABILITIES")


def require_applied(compiled: ov.CompiledModel, properties: dict[str, Any]) -> None:
    """OpenVINO ignores a hint that it cannot follow."""
    if _PRECISION in properties and (actual := compiled.get_property(_PRECISION)) != properties[_PRECISION]:
        raise UnsupportedFeatureError(
            f"openvino computes in {actual.get_type_name()} on this device, not in "
            f"{properties[_PRECISION].get_type_name()}. Leave activation_data_type at its default."
        )
