"""The one place that imports ONNX Runtime, with its telemetry off."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, when the runtime starts.

import onnxruntime as ort
from onnxruntime.capi._pybind_state import get_hardware_devices

ort.disable_telemetry_events()  # For a program that imported it first.

__all__ = ["get_hardware_devices", "ort"]
