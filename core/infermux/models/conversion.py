"""From a checkpoint to an `Architecture`, and through a plugin's writer into the store."""

import functools
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from infermux.contract.backend import Catalog, LoadRequest
from infermux.contract.errors import ModelError, UnsupportedFeatureError
from infermux.contract.files import SIDE_FILES, STAMP_FILE, ModelFiles
from infermux.contract.model.family import LanguageModel
from infermux.contract.operations import Architecture, Operations
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint
from infermux.models.describing import describe_model, graph_digest, require_operations
from infermux.models.gguf.naming import GGUF
from infermux.models.gguf.refusal import require_translated, unconverted
from infermux.models.graph.calibration import sample_tokens
from infermux.models.graph.lowering import lower
from infermux.models.graph.replay import GraphArchitecture
from infermux.models.graph.weights import Weights
from infermux.models.source_digest import source_digest
from infermux.models.store import key_of
from infermux.models.stored_forms import plain_tensors

# Raise this whenever an earlier release could not run a converted folder. People ship those.
_FOLDER_VERSION = 1
# Plugins call `require_convertible` without a request, so the loader leaves here what that would hold.
_checked_for: ContextVar[tuple[str, Catalog] | None] = ContextVar("checked_for", default=None)


@contextmanager
def checking_for(backend: str, catalog: Catalog) -> Iterator[None]:
    token = _checked_for.set((backend, catalog))
    try:
        yield
    finally:
        _checked_for.reset(token)


def require_convertible(name: str, config: Mapping[str, Any], remedy: str) -> None:
    """Refuse a checkpoint whose `config.json` no family describes, ending with `remedy`.

    Within `Backend.check_checkpoint`, also refuse one that needs an operation which the backend lacks.
    """
    backend, catalog = _checked_for.get() or ("", Catalog())
    model = describe_model(name, config, catalog, remedy)
    if backend:
        require_operations(name, lower(model), backend, catalog)


def read_graph(request: LoadRequest) -> LanguageModel:
    """The request's model as backends build it, without its weights."""
    return lower(_described(request), request.settings.supported_lora_ranks)


def read_architecture(request: LoadRequest, stage: str = "load") -> Architecture:
    """The request's checkpoint. Reading its tensors reports progress as `stage`."""
    model, graph = request.model, read_graph(request)
    require_operations(model.name, graph, request.backend, request.catalog)
    on_read = functools.partial(request.progress, stage)
    if model.format == GGUF:
        from infermux.models.gguf.checkpoint import read_weights  # The gguf package is slow to import.

        weights = read_weights(model.path, graph, on_read, with_blocks=_keeps_blocks(request))
    else:
        stored = Checkpoint(model.path, on_read)
        weights = Weights(graph, plain_tensors(stored, model.read_json("config.json")))
    tokenizer, eager_operations = model.find("tokenizer.json"), request.catalog.eager_operations
    if tokenizer is None or eager_operations is None:
        return GraphArchitecture(graph.logits, weights, graph.max_positions)

    def calibrate(count: int) -> Operations[Floats]:
        first, count = model.read_json("config.json").get("bos_token_id"), min(count, graph.max_positions)
        return eager_operations(sample_tokens(tokenizer, first, graph.logits.width, count))

    return GraphArchitecture(graph.logits, weights, graph.max_positions, calibrate)


def _described(request: LoadRequest) -> LanguageModel:
    model, catalog = request.model, request.catalog
    if model.format != GGUF:
        return describe_model(model.name, model.read_json("config.json"), catalog)
    require_translated(model)
    try:
        described = describe_model(model.name, model.read_json("config.json"), catalog, remedy="")
        require_operations(model.name, lower(described), request.backend, catalog)
    except (ModelError, UnsupportedFeatureError) as error:
        raise unconverted(str(error)) from error
    return described


def _keeps_blocks(request: LoadRequest) -> bool:
    return request.model.format == GGUF and request.settings.weights == "auto"


def convert_checkpoint(
    request: LoadRequest, key: Mapping[str, str], write: Callable[[Architecture, Path], object]
) -> Path:
    """The store's folder with what `write` makes of the checkpoint, and the model's side files.

    `key` holds whatever else decides the result, such as the weights' type and the runtime's version. The
    model's graph and the source of the package that `write` is in are part of the key already.
    """
    model = request.model

    def build(folder: Path) -> None:
        write(read_architecture(request, "convert"), folder)
        for name in SIDE_FILES:
            if path := model.find(name):
                shutil.copyfile(path, folder / name)
        (folder / STAMP_FILE).write_text(json.dumps({"version": _FOLDER_VERSION}), encoding="utf-8")

    plugin = write.__module__.partition(".")[0]
    common = {
        **key_of(model),
        "description": graph_digest(_described(request)),
        "converter": source_digest("infermux.models", "infermux.contract.model", plugin),
        "backend": request.backend,
        "device": request.device.kind,
    }
    if _keeps_blocks(request):
        common["blocks"] = "kept"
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
    if request.settings.supported_lora_ranks and request.model.format not in ("safetensors", GGUF):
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


def choose_kv_cache_type(request: LoadRequest, available: tuple[str, ...]) -> str:
    """What the `kv_cache_type` setting comes to. The first of `available` is the default."""
    wanted, names = request.settings.kv_cache_type, dict.fromkeys(("default", *available))
    if wanted not in names:
        raise UnsupportedFeatureError(
            f"kv_cache_type='{wanted}' is not available on {request.backend} ({request.device.name}) "
            f"with this model. It has: {', '.join(names)}."
        )
    return available[0] if wanted == "default" else wanted
