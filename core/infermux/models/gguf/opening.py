"""Gives a GGUF file the side files of a checkpoint, so that the rest of infermux reads it as one."""

from pathlib import Path

import attrs

from infermux.contract.files import ModelFiles, Store
from infermux.models.source_digest import source_digest
from infermux.models.store import key_of


def with_side_files(model: ModelFiles, store: Store) -> ModelFiles:
    """They are made from the header. Whatever lies beside the file is not read."""

    def build(folder: Path) -> None:
        from infermux.models.gguf.side_files import write_side_files  # The gguf package is slow to import.

        write_side_files(model.path, folder)

    key = key_of(model) | {"part": "gguf header", "converter": source_digest("infermux.models.gguf")}
    return attrs.evolve(model, folders=(store.get_or_build(key, build),))
