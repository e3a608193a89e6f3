"""Refuses to convert a sound GGUF file, in a way that lets `auto` try the next backend."""

from infermux.contract.errors import ModelError
from infermux.contract.files import ModelFiles
from infermux.models.gguf.summary import read_summary

_REMEDY = 'The backend llamacpp runs a GGUF file as it is: pip install "infermux[llamacpp]"'


class UnconvertedError(ModelError):
    """One backend cannot convert the file, and another may run it."""


def unconverted(refusal: str) -> UnconvertedError:
    return UnconvertedError(f"{refusal.strip()} {_REMEDY}")


def require_translated(model: ModelFiles) -> None:
    if refusal := read_summary(model).refusal:
        raise unconverted(f"Cannot convert {model.name}: {refusal}.")
