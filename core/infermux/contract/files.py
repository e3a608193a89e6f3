"""A model on disk, and the store of what is built from it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs

from infermux.contract.errors import InputError, ModelError, reraised_as

#: Marks a folder that infermux converted, with the version of that format.
STAMP_FILE = "infermux.json"
#: The small files that go with a model in any format.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    STAMP_FILE,
)


@attrs.frozen(kw_only=True)
class ModelFiles:
    """One model, local or downloaded."""

    #: As the user gave it.
    name: str
    #: `safetensors`, `onnx`, `openvino`, `mlc`, or a backend's own file extension.
    format: str
    #: The main file: the weights or their index, or the graph.
    path: Path
    #: Where side files may lie, nearest first.
    folders: tuple[Path, ...]
    #: Changes whenever the files do.
    fingerprint: str
    #: The hub commit.
    revision: str | None = None

    def find(self, name: str) -> Path | None:
        """The nearest side file of that name."""
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON side file; empty if there is none."""
        path = self.find(name)
        return read_json(path) if path else {}


def read_json(path: Path) -> dict[str, Any]:
    with reraised_as(ModelError, f"Cannot read {path}"):
        return dict(json.loads(path.read_bytes()))


def require_output_file(path: Path) -> None:
    """For refusing a file that cannot be written before the work that fills it."""
    with reraised_as(InputError, f"Cannot write {path}"):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: name a file in a folder that exists.")


class Store(Protocol):
    """The cache of converted and compiled models."""

    def get_or_build(self, key: Mapping[str, str], build: Callable[[Path], object]) -> Path:
        """The folder for `key`. If it is missing or damaged, `build` fills an empty one, under a lock."""
