"""The `mlc` backend."""

from infermux.plugin import Backend, hookimpl
from infermux_mlc.backend import MLCBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [MLCBackend()]
