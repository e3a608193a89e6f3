"""The `onnxruntime` backend."""

from infermux.plugin import Backend, hookimpl
from infermux_onnxruntime.backend import OnnxRuntimeBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [OnnxRuntimeBackend()]
