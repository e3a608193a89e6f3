"""From a checkpoint to an `EncoderArchitecture`, and through a plugin's writer into the store."""

from collections.abc import Callable, Mapping
from pathlib import Path

from infermux.contract.backend import LoadRequest
from infermux.contract.encoder import EncoderArchitecture
from infermux.contract.model.encoders import EncoderModel
from infermux.contract.model.family import LanguageModel
from infermux.contract.model.graph import Value
from infermux.models.checkpoint import Checkpoint
from infermux.models.describing import graph_digest
from infermux.models.encoders.describing import describe_encoder
from infermux.models.encoders.replay import GraphEncoderArchitecture
from infermux.models.graph.fusing import fuse
from infermux.models.graph.scales import fold_scales
from infermux.models.graph.sensitivity import mark_sensitive
from infermux.models.graph.weights import Tensors, Weights
from infermux.models.source_digest import source_digest
from infermux.models.store import key_of
from infermux.models.stored_forms import plain_tensors


def described(request: LoadRequest) -> EncoderModel:
    return describe_encoder(request.model.name, request.model.read_json("config.json"), request.catalog)


def read_encoder(request: LoadRequest, stage: str = "load") -> EncoderArchitecture:
    """The request's checkpoint as an encoder. Reading its tensors reports progress as `stage`."""
    model = described(request)
    states = mark_sensitive(fuse(fold_scales(model.states)))
    stored = Checkpoint(request.model.path, lambda done, total: request.progress(stage, done, total))
    weights = weights_of(states, model, plain_tensors(stored, request.model.read_json("config.json")))
    return GraphEncoderArchitecture(states, weights, model.max_positions)


def weights_of(result: Value, model: EncoderModel, stored: Tensors) -> Weights:
    """For a part of the model."""
    return Weights(_as_language_model(result, model), stored)


def _as_language_model(result: Value, model: EncoderModel) -> LanguageModel:
    return LanguageModel(logits=result, max_positions=model.max_positions, stored_as=model.stored_as)


def convert_encoder(
    request: LoadRequest, key: Mapping[str, str], write: Callable[[EncoderArchitecture, Path], object]
) -> Path:
    """The store's folder with what `write` makes of the checkpoint. `key` is as for `convert_checkpoint`."""
    model = described(request)
    plugin = write.__module__.partition(".")[0]
    common = {
        **key_of(request.model),
        "encoder": graph_digest(_as_language_model(model.states, model)),
        "converter": source_digest("infermux.models", "infermux.contract.model", plugin),
        "backend": request.backend,
        "device": request.device.kind,
    }
    return request.store.get_or_build(
        common | dict(key), lambda folder: write(read_encoder(request, "convert"), folder)
    )
