"""What a model's weights are, and the arithmetic that OpenVINO is told to use for them."""

from collections import Counter
from math import prod
from typing import Any

from infermux.plugin import Device, LoadRequest, UnsupportedFeatureError, require_activations
from infermux_openvino.convert.spreading import IS_SPREAD
from infermux_openvino.devices.discovery import find_devices
from infermux_openvino.runtime import ov, shared_core

_TYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "int8"}
_TYPE_NAMES |= {"i4": "int4", "u4": "int4", "nf4": "int4"}
_PRECISION = "INFERENCE_PRECISION_HINT"
_ACTIVATION_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"


def weights_of(model: ov.Model) -> str:
    sizes: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and len(node.shape) > 1:
            name = node.get_element_type().get_type_name()
            sizes[_TYPE_NAMES.get(name, name)] += prod(node.shape)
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
    if weights.startswith("int") and request.device.kind == "cpu":  # A GPU decides for each matrix itself.
        available.append("int8")
    require_activations(request, weights, tuple(available))


def precision_properties(request: LoadRequest, model: ov.Model, weights: str) -> dict[str, Any]:
    if request.device.kind == "npu":  # It has no choice.
        return {}
    if weights == "float32":
        exact = {_PRECISION: ov.Type.f32, "KV_CACHE_PRECISION": ov.Type.f32, _ACTIVATION_GROUP: 0}
        return exact | {"EXECUTION_MODE_HINT": ov.properties.hint.ExecutionMode.ACCURACY}
    # The default cache of 8 bits loses accuracy, and is no faster.
    return {"KV_CACHE_PRECISION": ov.Type.f16} | {
        "default": _default_arithmetic(request.device, model, weights),
        "float32": {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: 0},
        "float16": {_PRECISION: ov.Type.f16, _ACTIVATION_GROUP: 0},
        "int8": {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: 32},
    }[request.settings.activation_data_type]


def _default_arithmetic(device: Device, model: ov.Model, weights: str) -> dict[str, Any]:
    """OpenVINO's own choice, unless a known better one exists.

    A CPU without float16 has no matrix unit either, so its bfloat16 only costs accuracy. That accuracy is
    better spent on larger groups of activations, which prefill faster.
    """
    if device.kind != "cpu" or _has_float16(device):
        return {}
    if weights == "int8" and model.has_rt_info(IS_SPREAD):
        return {_PRECISION: ov.Type.f32, _ACTIVATION_GROUP: 64}
    return {_PRECISION: ov.Type.f32} if weights == "float16" else {}


def _has_float16(device: Device) -> bool:
    return "FP16" in shared_core().get_property(find_devices()[device], "OPTIMIZATION_CAPABILITIES")


def require_applied(compiled: ov.CompiledModel, properties: dict[str, Any]) -> None:
    """OpenVINO ignores a hint that it cannot follow."""
    if _PRECISION in properties and (actual := compiled.get_property(_PRECISION)) != properties[_PRECISION]:
        raise UnsupportedFeatureError(
            f"openvino computes in {actual.get_type_name()} on this device, not in "
            f"{properties[_PRECISION].get_type_name()}. Leave activation_data_type at its default."
        )
