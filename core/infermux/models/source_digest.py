"""Tells one version of the code from another, so that what it built is built again when it changes."""

import functools
import hashlib
import importlib
from pathlib import Path


@functools.cache
def source_digest(*modules: str) -> str:
    """Of the source of these modules, and of all that lies under those that are packages."""
    digest = hashlib.sha256()
    for module in map(importlib.import_module, modules):
        if hasattr(module, "__path__"):
            files = [file for folder in module.__path__ for file in sorted(Path(folder).rglob("*.py"))]
        else:
            files = [Path(file)] if (file := getattr(module, "__file__", None)) else []
        for path in files:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
