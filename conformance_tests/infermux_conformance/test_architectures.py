"""Architectures and adapters

Further checkpoints use every operation, and set every field, between them. A backend may refuse one with a
typed error, but what it loads must be right.
"""

import functools
from contextlib import closing

import pytest

from infermux import Feature
from infermux_conformance import checks, every_operation, variants
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.families import COVERING, FAMILIES, SHORT_CONTEXT
from infermux_conformance.hybrid import newer_family, write_hybrid
from infermux_conformance.loader import Refused, Unconverted
from infermux_conformance.seeding import write_family_checkpoint

_GEMMA, _SIGHTED_PHI = COVERING
# What each clause tries in turn. Most share one engine, since a backend may take long to compile.
_WITH_EVERYTHING = ((_SIGHTED_PHI, variants.RANKS), (_SIGHTED_PHI, ()))
_RANDOM_CALLS = 60


@pytest.fixture(scope="module")
def first_loaded(subject):
    """The `Variant` of the first `(family, LoRA ranks)` that the backend loads."""
    loaded = []

    @functools.cache
    def load(family, ranks):
        try:
            loaded.append(
                subject.loader.variant(write_checkpoint, FAMILIES[family], supported_lora_ranks=ranks)
            )
        except (Refused, Unconverted) as error:
            return error
        return loaded[-1]

    def first(*choices):
        for choice in choices:
            if isinstance(result := load(*choice), variants.Variant):
                result.start_over()
                return result
        raise result

    yield first
    for variant in loaded:
        variant.close()


@clause("H1", DECODER)
def test_gemma(first_loaded):
    """Gemma 3 (windows on some layers, query and key norms, GELU) is within 0.001, far past its window too,
    also after a fork or a rewind."""
    _check_family(first_loaded((_GEMMA, ())))


@clause("H2", DECODER)
def test_phi(first_loaded):
    """So is Phi-4-mini (partial and scaled rotation, a window on every layer)."""
    _check_family(first_loaded(*_WITH_EVERYTHING, ("phi4", ())))


@clause("H3", DECODER)
def test_long_context(first_loaded):
    """A cache made for `long_context`, and its forks, use the long frequencies, whatever other caches use."""
    checks.check_long_context(first_loaded(*_WITH_EVERYTHING, ("phi4", ())))


@clause("H4", DECODER)
def test_adapters(first_loaded):
    """With `supported_lora_ranks`, each cache and its forks use their own adapter or none, in a batch too."""
    variant = first_loaded(_WITH_EVERYTHING[0], ("llama3", variants.RANKS))
    if Feature.LORA not in variant.info.features:
        not_applicable("the backend does not declare lora")
    checks.check_adapters(variant)


@clause("H5", DECODER)
def test_embeddings(first_loaded):
    """In a vision-language model, a step's `embeddings` replace the rows that they name, and no others."""
    variant = first_loaded(*_WITH_EVERYTHING, ("smolvlm", ()))
    if Feature.INPUT_EMBEDDINGS not in variant.info.features:
        not_applicable("the backend does not declare input_embeddings")
    checks.check_embeddings(variant)


@clause("H6", DECODER)
def test_more_operations(subject):
    """A made-up model with layer norms, every activation function, and the other operations of a dense
    transformer is within 0.001, if the backend states them all."""
    _check_seeded(subject, every_operation.MODEL_TYPE, {})


@clause("H7", DECODER)
def test_families_of_plugins(subject):
    """So is a tiny seeded checkpoint for each of the `examples` of each family that a plugin adds."""
    registry, refusal = variants.registry(), None
    for model_type in sorted(
        registry.added_families.keys() - {every_operation.MODEL_TYPE, *registry.catalog.encoders}
    ):
        for example in registry.catalog.families[model_type].examples:
            try:
                _check_seeded(subject, model_type, example)
            except Refused as error:
                refusal = error
    if refusal:
        raise refusal


@clause("H8", DECODER)
def test_delta_rule_and_experts(subject):
    """So is Qwen3.5-MoE (causal convolution, the gated delta rule, routed and shared experts). Its recurrent
    state is declared in `state_bytes`, and is copied by a fork."""
    with closing(subject.loader.variant(write_hybrid, {"exact": subject.exact})) as variant:
        assert variant.info.state_bytes > 0, "state_bytes is 0"
        _check_family(variant)


@clause("H9", DECODER)
@pytest.mark.parametrize("family", ["granite4-hybrid", "gemma4", "gpt-oss"])
def test_newer_families(subject, family):
    """So are Granite 4's hybrids (Mamba 2), Gemma 4 (keys shared between layers) and gpt-oss (sinks)."""
    with closing(subject.loader.variant(write_checkpoint, newer_family(family, subject.exact))) as variant:
        _check_family(variant)


@clause("H10", DECODER, Feature.REWIND)
@pytest.mark.parametrize("has_state", [True, False], ids=["state", "rings"])
def test_snapshots(subject, has_state):
    """A snapshot of recurrent state, or of rings, is not changed by later steps. It can be restored many
    times, into a fork too, and after its own cache has closed."""
    model = (write_hybrid, {"exact": subject.exact}) if has_state else (write_checkpoint, FAMILIES[_GEMMA])
    with closing(subject.loader.variant(*model)) as variant:
        checks.check_snapshots(variant)


def _check_seeded(subject, model_type, example):
    changes = {"model_type": model_type, "registry": variants.registry(), **example}
    with closing(subject.loader.variant(write_family_checkpoint, changes)) as variant:
        _check_family(variant)


def _check_family(variant):
    checks.check_plain(variant)
    checks.check_random_calls(variant, _RANDOM_CALLS)
    if variant.most_tokens < SHORT_CONTEXT:
        not_applicable(f"it is right within its capacity, which ends at {variant.most_tokens} tokens")
