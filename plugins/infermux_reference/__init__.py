"""The `reference` backend: plain NumPy in float32. It is the other backends' oracle, and the smallest plugin."""

from infermux.plugin import Backend, hookimpl
from infermux_reference.backend import ReferenceBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [ReferenceBackend()]
