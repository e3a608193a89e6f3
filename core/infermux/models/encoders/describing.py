"""From a `config.json` to an encoder's graph. A language model loses its head and its cache."""

from collections.abc import Mapping
from typing import Any

import attrs

from infermux.contract.backend import Catalog
from infermux.contract.encoder import ENCODER_OPERATIONS
from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork, SelfAttend
from infermux.contract.model.graph import Attend, Project, ReplaceRows, Value
from infermux.models.describing import explaining, families_of
from infermux.models.encoders.families import FAMILIES
from infermux.models.graph.rewriting import rewrite

_REMEDY = "Choose another model, or load an ONNX or OpenVINO export of it."


def encoder_families_of(catalog: Catalog) -> Mapping[str, EncoderFamily]:
    return {model_type: family for family in FAMILIES for model_type in family.model_types} | dict(
        catalog.encoders
    )


def describe_encoder(name: str, config: Mapping[str, Any], catalog: Catalog) -> EncoderModel:
    encoders, net = encoder_families_of(catalog), EncoderNetwork(families_of(catalog))
    with explaining(name, config, _REMEDY):
        if family := encoders.get(config.get("model_type", "")):
            model = family.build(ModelConfig(config), net)
        elif config.get("model_type") in families_of(catalog):
            model = _of_language_model(ModelConfig(config), net)
        else:
            raise ModelError(
                f"the model types that are converted are language models and {', '.join(sorted(encoders))}"
            )
        if others := {value.operation.name for value in model.states.history()} - ENCODER_OPERATIONS:
            raise ModelError(f"it needs {', '.join(sorted(others))}, which embedders and rerankers lack")
        return model


def _of_language_model(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    # Gemma's switch splits a window between the two sides of a token, and the general one doubles it.
    splits = config.flag("use_bidirectional_attention")
    is_causal = not splits and config.get("is_causal") is not False
    model = net.text_model(config.replace(use_bidirectional_attention=False, is_causal=True))

    def without_cache(value: Value) -> Value:
        if isinstance(value.operation, ReplaceRows):
            return value.inputs[0]
        if type(attend := value.operation) is not Attend:
            return value
        if attend.window and not is_causal:
            attend = attrs.evolve(attend, window=(attend.window // 2 if splits else attend.window) + 1)
        operation = SelfAttend(**attrs.asdict(attend, recurse=False), is_causal=is_causal)
        return attrs.evolve(value, operation=operation)

    head = next(x for x in model.logits.history() if isinstance(x.operation, Project) and x.operation.is_head)
    states = rewrite(head.inputs[0], without_cache)
    return EncoderModel(
        states=states,
        max_positions=model.max_positions,
        score=net.linear(net.pool(states, "lasttoken"), "score", 1),
        stored_as=model.stored_as,
    )
