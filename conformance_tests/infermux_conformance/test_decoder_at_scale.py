"""Decoder: at the sizes of real models, and at its own limits"""

from contextlib import closing

import pytest

from infermux import Feature
from infermux_conformance import checks, scale_checks, scale_models
from infermux_conformance.clauses import DECODER, clause, untested
from infermux_conformance.loader import Refused, Unconverted
from infermux_conformance.probes import bytes_for, decoder_of
from infermux_conformance.subject import TOLERANCE
from infermux_conformance.variants import Variant

# float32 itself rounds a rotation's angle by 0.0005 at position 8,192.
_LONG_TOLERANCE = 0.02
_POOL_TOKENS = 1500


@pytest.fixture
def on_long_model(subject, request):
    """Runs a check. Without that model it goes as far as the suite's first one does."""

    def run(check):
        try:
            variant = subject.loader.variant(scale_models.write_long, tolerance=_LONG_TOLERANCE)
        except (Refused, Unconverted) as error:
            check(variant := request.getfixturevalue("variant"))
            untested(f"it is right up to {variant.most_tokens} tokens, but {error}")
        with closing(variant):
            check(variant)

    return run


@pytest.fixture
def small_pool(subject):
    budget = bytes_for(decoder_of(subject.engine).info, tokens=_POOL_TOKENS, caches=6)
    with closing(
        Variant(subject.load(kv_cache_bytes=budget), subject.checkpoint, tolerance=TOLERANCE)
    ) as made:
        yield made


@clause("D12", DECODER)
@pytest.mark.parametrize("weights", [None, "auto"])
def test_biases(subject, weights):
    """Each `Linear.bias` is added, and each norm uses its own epsilon, with the default `weights` too."""
    with closing(subject.loader.variant(scale_models.write_biased, **_only(weights))) as variant:
        checks.check_positions(variant)
        checks.check_together(variant, {}, {}, {})


@clause("D13", DECODER)
@pytest.mark.parametrize("weights", [None, "auto", "float16"])
def test_large_activations(subject, weights):
    """Large activations do not overflow in any type of `weights`: neither a norm's squares, which float16
    cannot hold, nor the exponentials of gates and of attention."""
    changes = {"sharp_attention": subject.exact and not weights}
    write = scale_models.write_with_outliers
    with closing(
        subject.loader.variant(write, changes, tolerance=_LONG_TOLERANCE, **_only(weights))
    ) as variant:
        checks.check_together(variant, {}, {}, {})
        variant.grow("a prompt", (variant.sequence(), 150), rows=32)


@clause("D14", DECODER)
@pytest.mark.parametrize("weights", [None, "auto"])
def test_real_widths(subject, weights):
    """Real widths work: token ids past 65,535, a vocabulary of odd size, heads of 128 in groups of three,
    and rows of more than 2,048."""
    with closing(
        subject.loader.variant(scale_models.write_wide, tolerance=TOLERANCE, **_only(weights))
    ) as variant:
        scale_checks.check_widths(variant)


@clause("D15", DECODER)
def test_long_sequences(on_long_model):
    """Every position is right, up to 8,448 or its `capacity`: in chunks, token by token, and in a step of
    2,100 tokens or `max_step_tokens`."""
    on_long_model(scale_checks.check_long_sequence)


@clause("D16", DECODER)
def test_step_sizes(on_long_model):
    """A step may have any size around the edges of common tiles, and ask for up to 64 rows."""
    on_long_model(scale_checks.check_step_sizes)


@clause("D17", DECODER, Feature.FORK)
def test_long_forks(on_long_model):
    """Forks are right at and beside every likely edge of a page up to 4,096, in a chain, and many at once."""
    on_long_model(scale_checks.check_forks)


@clause("D18", DECODER, Feature.REWIND)
def test_long_rewinds(on_long_model):
    """Rewinds are right to and from every likely edge of a page, such as the multiples of 64, short or
    long."""
    on_long_model(scale_checks.check_rewinds)


@clause("D19", DECODER, Feature.BATCH)
@pytest.mark.parametrize("check", [scale_checks.check_wide_batches, scale_checks.check_lasting_batches])
def test_large_batches(on_long_model, check):
    """A batch keeps its rows apart at every size up to `max_sequences`, over many steps, and as sequences
    join, leave and change places."""
    on_long_model(check)


@clause("D20", DECODER)
def test_a_full_pool(small_pool):
    """`CacheFullError` changes nothing: once another cache has closed, the same call gives the right
    logits."""
    scale_checks.check_full_pool(small_pool)


@clause("D21", DECODER)
def test_churn(small_pool):
    """Closing or truncating a cache frees its memory, so any number of caches can follow each other."""
    scale_checks.check_churn(small_pool)


@clause("D22", DECODER)
def test_any_order_of_calls(variant):
    """Steps, forks, rewinds and closes may come in any order."""
    checks.check_random_calls(variant, 250)


def _only(weights):
    return {"weights": weights} if weights else {}
