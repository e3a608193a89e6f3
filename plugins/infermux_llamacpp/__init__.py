"""The llama.cpp backend, which runs a GGUF file as it is."""

from infermux.plugin import Backend, hookimpl
from infermux_llamacpp.backend import LlamaCppBackend


@hookimpl
def infermux_backends() -> list[Backend]:
    return [LlamaCppBackend()]
