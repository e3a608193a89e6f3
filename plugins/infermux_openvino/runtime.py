"""The one place that imports OpenVINO, with its telemetry off."""

import functools
import sys

# `import openvino` sends an event, unless this package cannot be imported; then it uses a stub.
_TELEMETRY = "openvino_telemetry"
_was_imported = _TELEMETRY in sys.modules
sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
try:
    import openvino as ov
    import openvino.opset13 as ops
    from openvino.opset15 import search_sorted
    from openvino.opset17 import grouped_matmul
    from openvino.utils.node_factory import NodeFactory
finally:
    if not _was_imported:
        del sys.modules[_TELEMETRY]

__all__ = ["NodeFactory", "grouped_matmul", "ops", "ov", "search_sorted", "shared_core", "type_name"]

_TYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "int8"}
_TYPE_NAMES |= {"i4": "int4", "u4": "int4", "nf4": "int4"}


@functools.cache
def shared_core() -> ov.Core:
    """Each core loads its devices' plugins anew. Set no property on this one: every engine uses it."""
    return ov.Core()


def type_name(element_type: ov.Type) -> str:
    """As infermux's settings spell it."""
    name: str = element_type.get_type_name()
    return _TYPE_NAMES.get(name, name)
