"""Architectures and adapters

Further checkpoints use every operation, and set every field, between them. A backend may refuse one with a
typed error, but what it loads must be right.
"""

import functools
from contextlib import closing

import pytest

import infermux
from infermux import Feature
from infermux_conformance import every_operation, variants
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.families import COVERING, FAMILIES, SHORT_CONTEXT
from infermux_conformance.seeding import write_family_checkpoint

_GEMMA, _SIGHTED_PHI = COVERING
_REFUSALS = (infermux.UnsupportedFeatureError, infermux.ModelError)
# What each clause tries in turn. Most share one engine, since a backend may take long to compile.
_WITH_EVERYTHING = ((_SIGHTED_PHI, variants.RANKS), (_SIGHTED_PHI, ()))


@pytest.fixture(scope="module")
def first_loaded(subject, pytestconfig, tmp_path_factory):
    """The `Variant` of the first `(family, LoRA ranks)` that the backend does not refuse."""
    loaded = []

    @functools.cache
    def load(family, ranks):
        folder = tmp_path_factory.mktemp(family)
        checkpoint = write_checkpoint(folder / "checkpoint", **FAMILIES[family])
        (folder / "prepared").mkdir()
        try:
            model = subject.backend.prepare_test_model(checkpoint, folder / "prepared")
            engine = subject.load(model=model, supported_lora_ranks=ranks)
        except _REFUSALS as error:
            return error
        loaded.append(variants.Variant(engine, checkpoint))
        return loaded[-1]

    def first(*choices):
        if pytestconfig.getoption("infermux_model"):
            not_applicable("the model was given in the backend's own format")
        for choice in choices:
            if isinstance(result := load(*choice), variants.Variant):
                result.end_sequences()
                return result
        return not_applicable(f"the backend refuses the model: {result}")

    yield first
    for variant in loaded:
        variant.close()


@clause("H1", DECODER)
def test_gemma(first_loaded):
    """Gemma 3 (windows on some layers, query and key norms, GELU) is within 0.001, past its window too,
    also after a fork or a truncation."""
    _check_plain(first_loaded((_GEMMA, ())))


@clause("H2", DECODER)
def test_phi(first_loaded):
    """So is Phi-4-mini (partial and scaled rotation, a window on every layer)."""
    _check_plain(first_loaded(*_WITH_EVERYTHING, ("phi4", ())))


@clause("H3", DECODER)
def test_long_context(first_loaded):
    """A cache made for `long_context`, and its forks, use the long frequencies, whatever other caches use."""
    variants.check_long_context(first_loaded(*_WITH_EVERYTHING, ("phi4", ())))


@clause("H4", DECODER)
def test_adapters(first_loaded):
    """With `supported_lora_ranks`, each cache and its forks use their own adapter or none, in a batch too."""
    variant = first_loaded(_WITH_EVERYTHING[0], ("llama3", variants.RANKS))
    if Feature.LORA not in variant.info.features:
        not_applicable("the backend does not declare lora")
    variants.check_adapters(variant)


@clause("H5", DECODER)
def test_embeddings(first_loaded):
    """In a model that sees, a step's `embeddings` replace the rows that they name, and no others."""
    variant = first_loaded(*_WITH_EVERYTHING, ("smolvlm", ()))
    if Feature.INPUT_EMBEDDINGS not in variant.info.features:
        not_applicable("the backend does not declare input_embeddings")
    variants.check_embeddings(variant)


@clause("H6", DECODER)
def test_more_operations(check_family):
    """A made-up model with layer norms, every activation function, and the other operations of a dense
    transformer is within 0.001, if the backend states them all."""
    if refusal := check_family(every_operation.MODEL_TYPE, {}):
        not_applicable(f"the backend refuses the model: {refusal}")


@clause("H7", DECODER)
def test_families_of_plugins(check_family):
    """So is a tiny seeded checkpoint for each of the `examples` of each family that a plugin adds."""
    registry = variants.registry()
    added = sorted(registry.added_families.keys() - {every_operation.MODEL_TYPE, *registry.catalog.encoders})
    refusals = [
        check_family(model_type, example)
        for model_type in added
        for example in registry.catalog.families[model_type].examples
    ]
    if refusal := next(filter(None, refusals), None):
        not_applicable(f"the backend refuses a model: {refusal}")


@pytest.fixture
def check_family(subject, pytestconfig, tmp_path_factory):
    """Gives the backend's refusal, if it refuses."""

    def check(model_type, changes):
        if pytestconfig.getoption("infermux_model"):
            not_applicable("the model was given in the backend's own format")
        folder = tmp_path_factory.mktemp("family")
        checkpoint = write_family_checkpoint(
            folder / "checkpoint", model_type, registry=variants.registry(), **changes
        )
        (folder / "prepared").mkdir()
        try:
            model = subject.backend.prepare_test_model(checkpoint, folder / "prepared")
            engine = variants.load(**subject.settings | {"model": model})
        except _REFUSALS as error:
            return error
        with closing(variants.Variant(engine, checkpoint)) as variant:
            _check_plain(variant)
        return None

    return check


def _check_plain(variant):
    variants.check_positions(variant)
    variants.check_forks_and_rewinds(variant)
    variants.check_together(variant, {}, {}, {})
    if variant.most_tokens < SHORT_CONTEXT:
        not_applicable(f"it is right within its capacity, which ends at {variant.most_tokens} tokens")
