"""The `reference` backend: plain NumPy in float32, the others' oracle and the smallest plugin."""

from infermux.plugin import Backend, hookimpl
from infermux_reference.backend import ReferenceBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [ReferenceBackend()]
