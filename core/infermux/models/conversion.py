"""From a checkpoint to an `Architecture`, and through a plugin's writer into the store."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ModelError, UnsupportedFeatureError, describe
from infermux.contract.files import SIDE_FILES
from infermux.contract.operations import Architecture
from infermux.models.checkpoint import Checkpoint
from infermux.models.llama import Llama, LlamaConfig

# Raise this whenever the same checkpoint would be described or quantised differently.
_CONVERTER_VERSION = "1"


def require_convertible(name: str, config: Mapping[str, Any], remedy: str) -> None:
    """Refuse a checkpoint whose `config.json` no architecture here describes, ending with `remedy`."""
    kind = config.get("model_type")
    try:
        if kind != "llama":
            raise ModelError("only Llama-architecture checkpoints are converted")
        LlamaConfig.parse(config)
    except (ModelError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = (
            str(error) if isinstance(error, ModelError) else f"config.json is malformed ({describe(error)})"
        )
        architecture = ", ".join([*(config.get("architectures") or ()), f"model_type '{kind}'"])
        raise ModelError(f"Cannot convert {name} ({architecture}): {cause}. {remedy}") from error


def read_architecture(request: LoadRequest, stage: str = "load") -> Architecture:
    """The request's checkpoint. Reading its tensors reports progress as `stage`."""
    config = request.model.read_json("config.json")
    require_convertible(request.model.name, config, "Choose another model.")
    checkpoint = Checkpoint(request.model.path, lambda done, total: request.progress(stage, done, total))
    return Llama(LlamaConfig.parse(config), checkpoint)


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

    common = {
        "model": model.name if model.revision else str(model.path.parent),
        "fingerprint": model.fingerprint,
        "converter": _CONVERTER_VERSION,
        "backend": request.backend,
        "device": request.device.kind,
    }
    return request.store.get_or_build(common | dict(key), build)


def require_weights(request: LoadRequest, actual: str) -> None:
    """Refuse a `weights` setting that a ready-made model contradicts."""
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
