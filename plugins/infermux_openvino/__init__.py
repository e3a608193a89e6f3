"""The `openvino` backend."""

from infermux.plugin import Backend, hookimpl
from infermux_openvino.backend import OpenVINOBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [OpenVINOBackend()]
