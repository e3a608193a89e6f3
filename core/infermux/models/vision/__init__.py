"""The part of a vision-language model that sees."""

from infermux.models.vision.smolvlm import SHIPPED_FOLDER, convert_vision, open_vision

__all__ = ["SHIPPED_FOLDER", "convert_vision", "open_vision"]
