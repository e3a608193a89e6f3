"""Reads and writes recordings and pictures. Its libraries are optional, and imported on first use."""

import importlib
from typing import Any

from infermux.contract.errors import UnsupportedFeatureError


def require_library(name: str) -> Any:
    """That module of the `media` extra."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:  # OSError: its shared library is missing.
        raise UnsupportedFeatureError(
            f"Recordings and pictures need {name}, which cannot be imported ({error}). "
            "Install the media extra, or run: pip install pillow soundfile soxr av"
        ) from error
