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
finally:
    if not _was_imported:
        del sys.modules[_TELEMETRY]

__all__ = ["ops", "ov", "shared_core"]


@functools.cache
def shared_core() -> ov.Core:
    """Each core loads its devices' plugins anew. Set no property on this one: every engine uses it."""
    return ov.Core()
