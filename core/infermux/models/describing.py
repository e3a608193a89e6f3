"""From a `config.json` to its family's graph, or to the reason why there is none."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from infermux.contract.backend import Catalog
from infermux.contract.errors import ModelError, UnsupportedFeatureError, describe
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.network import Network
from infermux.contract.operations import BASIC_OPERATIONS
from infermux.models.families import infermux_families
from infermux.models.stored_forms import read_quantization


def families_of(catalog: Catalog) -> Mapping[str, Family]:
    if catalog.families is not None:
        return catalog.families
    return {model_type: family for family in infermux_families() for model_type in family.model_types}


def describe_model(
    name: str, config: Mapping[str, Any], catalog: Catalog, remedy: str = "Choose another model."
) -> LanguageModel:
    with explaining(name, config, remedy):
        return Network(families_of(catalog)).text_model(ModelConfig(config))


@contextmanager
def explaining(name: str, config: Mapping[str, Any], remedy: str) -> Iterator[None]:
    """Turns whatever stops a family from describing `config` into a `ModelError`."""
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            read_quantization(config)
            yield
    except (ModelError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = (
            str(error) if isinstance(error, ModelError) else f"config.json is malformed ({describe(error)})"
        )
        kind = f"model_type '{config.get('model_type')}'"
        architecture = ", ".join([*(config.get("architectures") or ()), kind])
        raise ModelError(f"Cannot convert {name} ({architecture}): {cause}. {remedy}") from error


def require_operations(name: str, lowered: LanguageModel, backend: str, catalog: Catalog) -> None:
    needed = {value.operation.name for value in lowered.logits.history()}
    if missing := needed.difference(catalog.operations.get(backend, BASIC_OPERATIONS)):
        able = sorted(
            other for other, operations in catalog.operations.items() if needed.issubset(operations)
        )
        raise UnsupportedFeatureError(
            f"{name} needs operations that the {backend} backend lacks: {', '.join(sorted(missing))}. "
            + (
                f"Use a backend that has them: {', '.join(able)}."
                if able
                else "No installed backend has them."
            )
        )


def graph_digest(model: LanguageModel) -> str:
    numbers = {value: number for number, value in enumerate(model.logits.history())}
    steps = [(value.operation, [numbers[x] for x in value.inputs], value.width) for value in numbers]
    return hashlib.sha256(repr((steps, model.max_positions, model.stored_as)).encode()).hexdigest()[:16]
