"""Imports llama.cpp, and keeps its log off the terminal."""

import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

try:
    import llama_cpp
    from llama_cpp._ctypes_extensions import load_shared_library
except (AttributeError, OSError, RuntimeError) as error:  # Its libraries are loaded on import.
    raise ImportError(f"llama-cpp-python cannot load its libraries: {error}") from error
if not hasattr(llama_cpp, "llama_process"):
    raise ImportError(f"llama-cpp-python {llama_cpp.__version__} is too old")

lib: Any = llama_cpp
_ERROR = 4
_logger = logging.getLogger("infermux.llamacpp")
_thread = threading.local()


def ggml_function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    """One that llama-cpp-python has no binding for."""
    folder = Path(lib.llama_cpp._lib._name).parent
    return ctypes.CFUNCTYPE(result, *arguments)((name, load_shared_library(library, folder)))


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """A function of llama.cpp that fails gives its reason only to the log."""
    errors: list[str] = []
    _thread.errors = errors
    try:
        yield errors
    finally:
        del _thread.errors


def _log(level: int, text: bytes, _data: object) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    if level == _ERROR:
        getattr(_thread, "errors", []).append(line)


_log_callback = lib.llama_log_callback(_log)  # It must live as long as the library.
lib.llama_log_set(_log_callback, None)
lib.llama_backend_init()
