"""From a checkpoint to an `Architecture`, and through a plugin's writer into the store."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ModelError, UnsupportedFeatureError, describe
from infermux.contract.files import SIDE_FILES, STAMP_FILE, ModelFiles
from infermux.contract.operations import Architecture
from infermux.models.architectures.blueprint import Blueprint
from infermux.models.architectures.families import describe_model
from infermux.models.architectures.transformer import Transformer
from infermux.models.checkpoint import Checkpoint
from infermux.models.store import key_of

# Raise this whenever the same checkpoint would be described or quantised differently.
_CONVERTER_VERSION = "3"
# Raise this whenever an earlier release could not run a converted folder. People ship those.
_FOLDER_VERSION = 1


def require_convertible(name: str, config: Mapping[str, Any], remedy: str) -> None:
    """Refuse a checkpoint whose `config.json` no architecture here describes, ending with `remedy`."""
    _blueprint(name, config, remedy)


def read_blueprint_of(model: ModelFiles) -> Blueprint:
    return _blueprint(model.name, model.read_json("config.json"), "Choose another model.")


def _blueprint(name: str, config: Mapping[str, Any], remedy: str) -> Blueprint:
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            return describe_model(config)
    except (ModelError, ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = (
            str(error) if isinstance(error, ModelError) else f"config.json is malformed ({describe(error)})"
        )
        kind = f"model_type '{config.get('model_type')}'"
        architecture = ", ".join([*(config.get("architectures") or ()), kind])
        raise ModelError(f"Cannot convert {name} ({architecture}): {cause}. {remedy}") from error


def read_architecture(request: LoadRequest, stage: str = "load") -> Architecture:
    """The request's checkpoint. Reading its tensors reports progress as `stage`."""
    blueprint = read_blueprint_of(request.model)
    checkpoint = Checkpoint(request.model.path, lambda done, total: request.progress(stage, done, total))
    return Transformer(blueprint, checkpoint, request.settings.supported_lora_ranks)


def convert_checkpoint(
    request: LoadRequest, key: Mapping[str, str], write: Callable[[Architecture, Path], object]
) -> Path:
    """The store's folder with what `write` makes of the checkpoint, and the model's side files.

    `key` holds whatever else decides the result, such as the weights' type and the runtime's version.
    """
    model = request.model

    def build(folder: Path) -> None:
        write(read_architecture(request, "convert"), folder)
        for name in SIDE_FILES:
            if path := model.find(name):
                shutil.copyfile(path, folder / name)
        (folder / STAMP_FILE).write_text(json.dumps({"version": _FOLDER_VERSION}), encoding="utf-8")

    common = {
        **key_of(model),
        "converter": _CONVERTER_VERSION,
        "backend": request.backend,
        "device": request.device.kind,
    }
    if ranks := request.settings.supported_lora_ranks:
        common["lora_rank"] = str(max(ranks))
    return request.store.get_or_build(common | dict(key), build)


def require_known_version(model: ModelFiles) -> None:
    if (version := model.read_json(STAMP_FILE).get("version", 1)) not in range(1, _FOLDER_VERSION + 1):
        raise ModelError(
            f"{model.name} was converted to version {version!r:.20} of infermux's format, and this release "
            f"reads up to version {_FOLDER_VERSION}. Upgrade infermux, or convert the checkpoint again."
        )


def require_checkpoint_for_lora(request: LoadRequest) -> None:
    if request.settings.supported_lora_ranks and request.model.format != "safetensors":
        raise UnsupportedFeatureError(
            f"supported_lora_ranks is set, but {request.model.name} is a ready-made {request.model.format} "
            "model, which takes no adapters. Load its safetensors checkpoint instead."
        )


def require_weights(request: LoadRequest, actual: str) -> None:
    """Refuse a `weights` or `supported_lora_ranks` setting that a ready-made model contradicts."""
    require_checkpoint_for_lora(request)
    if request.settings.weights not in ("auto", actual):
        raise UnsupportedFeatureError(
            f"weights='{request.settings.weights}' was asked for, but {request.model.name} holds {actual} "
            f"weights, which {request.backend} loads as they are. Use weights='auto', or a checkpoint."
        )


def require_activations(request: LoadRequest, weights: str, available: tuple[str, ...]) -> None:
    """Refuse an `activation_data_type` outside those `available` with these `weights`."""
    wanted = request.settings.activation_data_type
    if wanted not in ("default", *available):
        raise UnsupportedFeatureError(
            f"activation_data_type='{wanted}' is not available on {request.backend} ({request.device.name}) "
            f"with this model's {weights} weights. It has: {', '.join(('default', *available))}."
        )
