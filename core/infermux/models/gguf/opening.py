"""Gives a GGUF file the side files of a checkpoint, so that the rest of infermux reads it as one."""

import json
from pathlib import Path

import attrs

from infermux.contract.errors import ModelError
from infermux.contract.files import ModelFiles, Store
from infermux.models.source_digest import source_digest
from infermux.models.store import key_of

_SUMMARY = "gguf.json"


class UnconvertedError(ModelError):
    """A sound GGUF file that one backend cannot convert, and that another may run."""


def unconverted(refusal: str) -> UnconvertedError:
    remedy = 'The backend llamacpp runs a GGUF file as it is: pip install "infermux[llamacpp]"'
    return UnconvertedError(f"{refusal.strip()} {remedy}")


@attrs.frozen(kw_only=True)
class Summary:
    """What a later load needs to know of a file, so that it starts without parsing the header."""

    weights: str
    #: Why it cannot be converted, as a clause. Empty if it can.
    refusal: str

    def write(self, folder: Path) -> None:
        (folder / _SUMMARY).write_text(json.dumps(attrs.asdict(self)), encoding="utf-8")


def with_side_files(model: ModelFiles, store: Store) -> ModelFiles:
    """They are made from the header. Whatever lies beside the file is not read."""

    def build(folder: Path) -> None:
        from infermux.models.gguf.side_files import write_side_files  # The gguf package is slow to import.

        write_side_files(model.path, folder)

    key = key_of(model) | {"part": "gguf header", "converter": source_digest("infermux.models.gguf")}
    return attrs.evolve(model, folders=(store.get_or_build(key, build),))


def require_translated(model: ModelFiles) -> None:
    if refusal := _summary(model).refusal:
        raise unconverted(f"Cannot convert {model.name}: {refusal}.")


def gguf_weights(model: ModelFiles) -> str:
    """The type of a GGUF file's weights, as the `weights` setting spells it. Under 6 bits is `int4`."""
    return _summary(model).weights


def _summary(model: ModelFiles) -> Summary:
    return Summary(**model.read_json(_SUMMARY))
