"""The files that sentence-transformers keeps beside a model, and what they say that the model is for."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import attrs

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import read_json
from infermux.models.encoders.families import FAMILIES
from infermux.models.layout import Found

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
#: The settings of the first module. The others are the names that early releases gave that file.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
Task = Literal["embedder", "reranker"]

_HANDLED = ("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "LogitScore")
_LATER_MODULE = re.compile(r"[1-9]\d*_\w+")
_USUAL_EXPORTS = ("model.onnx", "openvino_model.xml")


@attrs.frozen(kw_only=True)
class Module:
    """One step from a text to its vector or its score."""

    #: The name of its class in sentence-transformers, or in full if it is from elsewhere.
    kind: str
    #: Of its files, from the folder that holds the list of modules.
    folder: PurePosixPath


def read_modules(path: Path) -> list[Module]:
    with reraised_as(ModelError, f"{path} is not a list of modules, each with a type and a path"):
        modules = [
            Module(
                kind=re.sub(r"^sentence_transformers\.(\w+\.)*", "", entry["type"]),
                folder=PurePosixPath(entry["path"]),
            )
            for entry in json.loads(path.read_bytes())
        ]
    for module in modules:
        if module.folder.is_absolute() or ".." in module.folder.parts:
            raise ModelError(f"{path} names the folder {module.folder}, which is outside the model's own.")
    return modules


def require_handled_modules(name: str, modules: Sequence[Module]) -> None:
    kinds = [module.kind for module in modules]
    if unknown := [kind for kind in kinds if kind not in _HANDLED]:
        raise ModelError(
            f"{name} has the module {unknown[0]}, which is not supported. The modules that are supported are "
            f"{', '.join(_HANDLED)}. Choose another model."
        )
    if kinds[:1] != ["Transformer"] or "Transformer" in kinds[1:]:
        raise ModelError(f"The {MODULES} of {name} must list one Transformer, and list it first.")


def nearest(name: str, model: Found, files: Collection[str]) -> str | None:
    """The file of that name in the model's folder, or else in one above it."""
    return next((path for folder in model.main.parents if (path := str(folder / name)) in files), None)


def main_models(models: Sequence[Found]) -> list[Found]:
    """Without the weights of later modules, nor an export's optimised and quantised copies beside it."""
    models = [model for model in models if not _LATER_MODULE.fullmatch(model.main.parent.name)] or list(
        models
    )
    usual = {model.main.parent for model in models if model.main.name in _USUAL_EXPORTS}
    return [
        model
        for model in models
        if model.main.parent not in usual
        or model.main.name in _USUAL_EXPORTS
        or "safetensors" in model.main.name
    ]


def task_of(model: Found, files: Collection[str], local: Callable[[str], Path]) -> Task | None:
    """`None` is a model that is made for neither. `local` gives the path of one of the `files`."""

    def read(name: str) -> dict[str, Any]:
        return read_json(local(path)) if (path := nearest(name, model, files)) else {}

    config, has_modules = read("config.json"), nearest(MODULES, model, files) is not None
    if stated := has_modules and read(SETTINGS).get("model_type"):
        return "reranker" if stated == "CrossEncoder" else "embedder"
    if has_architecture(config, "ForSequenceClassification"):
        return "reranker"
    is_encoder = any(config.get("model_type") in family.model_types for family in FAMILIES)
    return "embedder" if has_modules or is_encoder else None


def has_architecture(config: Mapping[str, Any], ending: str | tuple[str, ...]) -> bool:
    return any(str(name).endswith(ending) for name in config.get("architectures") or ())
