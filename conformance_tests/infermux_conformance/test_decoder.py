"""Decoder

Each loop starts with its smallest input, so a failure shows the smallest that fails.
"""

import itertools

import pytest

from infermux import Feature
from infermux.plugin import CacheFullError
from infermux_conformance.clauses import DECODER, clause

# Around the edges of common block sizes.
_LENGTHS = (1, 2, 3, 15, 16, 17, 31, 32, 33, 70)


@clause("D1", DECODER)
def test_prefill(subject, driver):
    """A step on a new cache gives the logits of its last token."""
    for length in _LENGTHS:
        ids, cache = subject.tokens(length), driver.new_cache()
        subject.assert_reference(ids, driver.feed(cache, ids), f"a prefill of {length}")
        driver.close(cache)


@clause("D2", DECODER)
def test_decoding(subject, driver):
    """Tokens fed one at a time give the same logits."""
    ids, cache = subject.tokens(36), driver.new_cache()
    for length, token in enumerate(ids, 1):
        subject.assert_reference(ids[:length], driver.feed(cache, [token]), f"decoding token {length}")


@clause("D3", DECODER)
def test_chunked_prefill(subject, driver):
    """A step goes on at the position where the last one ended, also after one that wanted no logits."""
    for first, second in ((1, 2), (2, 2), (3, 5), (16, 16), (31, 3), (33, 40)):
        ids, cache = subject.tokens(first + second), driver.new_cache()
        head = min(first, driver.info.max_step_tokens or first)
        (nothing,) = driver.forward((cache, ids[:head], 0))
        assert len(nothing) == 0
        subject.assert_reference(ids, driver.feed(cache, ids[head:]), f"chunks of {first} and {second}")
        driver.close(cache)


@clause("D4", DECODER)
def test_the_whole_window(subject, driver):
    """A cache holds `max_num_tokens`, growing if it must."""
    ids, cache = subject.tokens(subject.engine.info.max_num_tokens), driver.new_cache()
    ends = [len(ids) - 2] if driver.info.prefill_from_zero else [7, len(ids) // 3, len(ids) - 2]
    start = 0
    for end in (*ends, len(ids) - 1, len(ids)):
        subject.assert_reference(ids[:end], driver.feed(cache, ids[start:end]), f"filling it to {end}")
        start = end


@clause("D5", DECODER)
def test_caches_are_apart(subject, driver):
    """Caches share nothing: not when they take turns, and not when a new one follows a closed one."""
    for round_ in range(2):
        histories = [subject.tokens(7, seed=10 * round_ + index) for index in range(2)]
        caches, held = [driver.new_cache() for _ in histories], [0, 0]
        for end, own in itertools.product((4, 5, 6, 7), (0, 1)):
            ids = histories[own][:end]
            try:
                logits = driver.feed(caches[own], ids[held[own] :])
            except CacheFullError:  # An NPU holds one sequence. Evict the other, as the toolkit does.
                driver.close(caches[1 - own])
                caches[1 - own], held[1 - own] = driver.new_cache(), 0
                logits = driver.feed(caches[own], ids[held[own] :])
            held[own] = end
            subject.assert_reference(ids, logits, "two caches in turns")
        driver.close_all()


@clause("D6", DECODER, Feature.MULTI_ROW_LOGITS)
def test_several_rows(subject, driver):
    """A step gives as many trailing rows as it asks for, in order."""
    for length, rows in ((2, 2), (5, 3), (16, 16)):
        ids, cache = subject.tokens(length), driver.new_cache()
        (logits,) = driver.forward((cache, ids, rows))
        assert len(logits) == rows
        subject.assert_reference(ids, logits, f"the last {rows} rows of {length}")
        driver.close(cache)


@clause("D7", DECODER, Feature.FORK)
def test_fork(subject, driver):
    """A fork holds the same tokens, and from then on neither cache affects the other, even by closing."""
    for length in (1, 5, 16, 32, 37):
        shared, left, right = subject.tokens(length), subject.tokens(3, seed=1), subject.tokens(3, seed=2)
        parent = driver.new_cache()
        driver.feed(parent, shared)
        child = driver.fork(parent)
        for count in (1, 2):
            for name, cache, own in (("parent", parent, left), ("fork", child, right)):
                logits = driver.feed(cache, own[count - 1 : count])
                subject.assert_reference(shared + own[:count], logits, f"the {name}, forked at {length}")
        driver.close(parent)
        driver.feed(driver.new_cache(), subject.tokens(length + 3, seed=3))  # May reuse the parent's memory.
        subject.assert_reference(shared + right, driver.feed(child, right[2:]), "a fork of a closed parent")
        driver.close_all()


@clause("D8", DECODER, Feature.REWIND)
def test_truncate(subject, driver):
    """`truncate` keeps at most the length asked for, says how much, and the next step follows exactly
    that."""
    for length, wanted in ((2, 1), (5, 3), (17, 16), (33, 32), (40, 7), (70, 33)):
        ids, new, cache = subject.tokens(length), subject.tokens(2, seed=1), driver.new_cache()
        driver.feed(cache, ids)
        kept = driver.truncate(cache, wanted)
        assert 0 <= kept <= wanted
        logits = driver.feed(cache, ids[kept:wanted] + new)
        subject.assert_reference(ids[:wanted] + new, logits, f"{length} tokens truncated to {wanted}")
        driver.close(cache)


@clause("D9", DECODER, Feature.FORK, Feature.REWIND)
@pytest.mark.parametrize("cut_the_fork", [False, True])
def test_truncating_into_a_shared_prefix(subject, driver, cut_the_fork):
    """Truncating one side of a fork, and writing there, leaves the other side as it was."""
    for length, wanted in ((3, 1), (40, 20)):
        ids, new, parent = subject.tokens(length), subject.tokens(4, seed=1), driver.new_cache()
        driver.feed(parent, ids)
        cut, whole = (parent, driver.fork(parent))[:: -1 if cut_the_fork else 1]
        kept = driver.truncate(cut, wanted)
        subject.assert_reference(ids[:wanted] + new, driver.feed(cut, ids[kept:wanted] + new), "the cut side")
        subject.assert_reference(ids + new[:1], driver.feed(whole, new[:1]), "the other side")
        driver.close_all()


@clause("D10", DECODER, Feature.BATCH)
def test_batches(subject, driver):
    """One `forward` takes any mix of prefill and decoding steps, and gives each the logits it would get
    alone."""
    histories = [subject.tokens(30, seed=index) for index in range(min(3, driver.info.max_sequences))]
    caches, ends = [driver.new_cache() for _ in histories], [0] * len(histories)
    for counts in ((1, 2, 5), (1, 1, 1), (4, 1, 0), (1, 0, 1), (1, 1, 1), (0, 7, 3), (1, 1, 1)):
        taking = [(index, count) for index, count in enumerate(counts[: len(caches)]) if count]
        results = driver.forward(*((caches[i], histories[i][ends[i] : ends[i] + n], 1) for i, n in taking))
        for (index, count), logits in zip(taking, results, strict=True):
            ends[index] += count
            subject.assert_reference(histories[index][: ends[index]], logits, f"a batch of steps of {counts}")
