"""Decoder

Each loop starts with its smallest input, so a failure shows the smallest that fails.
"""

import itertools

import numpy as np

from infermux import Feature
from infermux.plugin import Step
from infermux_conformance.clauses import DECODER, clause

# Around the edges of common block sizes.
_LENGTHS = (1, 2, 3, 15, 16, 17, 31, 32, 33, 70)


@clause("D1", DECODER)
def test_prefill(variant):
    """A step on a new cache gives the logits of its last token."""
    for length in _LENGTHS:
        variant.grow(f"a prefill of {length}", (variant.sequence(), length), rows=1)
        variant.end_sequences()


@clause("D2", DECODER)
def test_decoding(variant):
    """Tokens fed one at a time give the same logits."""
    sequence = variant.sequence()
    for _ in range(36):
        variant.grow("decoding", (sequence, 1))


@clause("D3", DECODER)
def test_chunked_prefill(variant):
    """A step goes on at the position where the last one ended, also after one that wanted no logits."""
    for first, second in ((1, 2), (2, 2), (3, 5), (16, 16), (31, 3), (33, 40)):
        sequence = variant.sequence()
        variant.grow("the first chunk", (sequence, first), rows=0)
        variant.grow(f"chunks of {first} and {second}", (sequence, second), rows=1)
        variant.end(sequence)


@clause("D4", DECODER)
def test_the_whole_window(variant):
    """A cache holds `max_num_tokens`, growing if it must."""
    sequence, most = variant.sequence(), variant.most_tokens
    for length in (7, most // 3, most - 2, most - 1, most):
        variant.grow_to(f"filling it to {length}", sequence, length, rows=1)


@clause("D5", DECODER)
def test_caches_are_apart(variant):
    """Caches share nothing: not when they take turns, and not when a new one follows a closed one."""
    for _ in range(2):
        for count, sequence in itertools.product((4, 1, 1, 1), [variant.sequence(), variant.sequence()]):
            variant.grow("two caches in turns", (sequence, count), rows=1)
        variant.end_sequences()


@clause("D6", DECODER, Feature.MULTI_ROW_LOGITS)
def test_several_rows(variant):
    """A step gives as many trailing rows as it asks for, in order."""
    for length, rows in ((2, 2), (5, 3), (16, 16)):
        variant.grow(f"the last {rows} rows", (variant.sequence(), length), rows=rows)
        variant.end_sequences()


@clause("D7", DECODER, Feature.FORK)
def test_fork(variant):
    """A fork holds the same tokens, and from then on neither cache affects the other, even by closing."""
    for length in (1, 5, 16, 32, 37):
        variant.grow("before the fork", (parent := variant.sequence(), length), rows=1)
        child = variant.fork(parent)
        for name, sequence in [("parent", parent), ("fork", child)] * 2:
            variant.grow(f"the {name}, forked at {length}", (sequence, 1))
        variant.end(parent)
        variant.grow("a cache that may reuse the parent's memory", (variant.sequence(), length + 3), rows=1)
        variant.grow("a fork of a closed parent", (child, 1))
        variant.end_sequences()


@clause("D8", DECODER, Feature.REWIND)
def test_truncate(variant):
    """`truncate` keeps at most the length asked for, says how much, and the next step follows exactly
    that."""
    for length, wanted in ((2, 1), (5, 3), (17, 16), (33, 32), (40, 7), (70, 33)):
        variant.grow("before truncating", (sequence := variant.sequence([wanted]), length), rows=1)
        variant.truncate(sequence, wanted)
        variant.grow(f"{length} tokens truncated to {wanted}", (sequence, 2), rows=1)
        variant.end(sequence)


@clause("D9", DECODER, Feature.FORK, Feature.REWIND)
def test_truncating_into_a_shared_prefix(variant):
    """Truncating one side of a fork, and writing there, leaves the other side as it was."""
    for (length, wanted), order in itertools.product(((3, 1), (40, 20), (200, 64), (300, 131)), (1, -1)):
        variant.grow("before the fork", (parent := variant.sequence([wanted]), length), rows=1)
        cut, whole = (parent, variant.fork(parent))[::order]
        variant.truncate(cut, wanted)
        variant.grow(f"the side that was cut to {wanted}", (cut, 4), rows=1)
        variant.grow(f"the other side, of {length}", (whole, 1))
        variant.end_sequences()


@clause("D10", DECODER, Feature.BATCH)
def test_batches(variant):
    """One `forward` takes any mix of prefill and decoding steps, and gives each the logits it would get
    alone."""
    sequences = [variant.sequence() for _ in range(3)]
    for counts in ((1, 2, 5), (1, 1, 1), (4, 1, 0), (1, 0, 1), (1, 1, 1), (0, 7, 3), (1, 1, 1)):
        variant.grow(f"a batch of steps of {counts}", *zip(sequences, counts, strict=True), rows=1)


@clause("D11", DECODER)
def test_logits_last(variant):
    """Logits stay as they are until the next `forward`, whatever is done to the caches meanwhile."""
    runner = variant.runner
    variant.grow("a prompt", (sequence := variant.sequence([2]), 5), rows=1)
    step = Step(cache=runner.cache_of(sequence), tokens=sequence.ids[:1], logit_rows=1)
    (logits,) = runner.call(lambda: runner.decoder.forward([step]))
    before = np.array(logits)
    variant.truncate(sequence, 2)
    variant.fork(sequence)
    variant.end_sequences()
    assert np.array_equal(logits, before), "the logits changed after a truncation, a fork or a close"
