"""Checks that reach a decoder's declared limits, and cross every likely edge of a page or a tile."""

import gc
import itertools
import tracemalloc

import numpy as np
import psutil

from infermux_conformance.runner import require

_POWERS = [2**exponent for exponent in range(3, 14)]
_PAGE_EDGES = sorted({*_POWERS[:-1], 48, 96, *range(64, 513, 64)})
# Where a decoder declares no limit, or a very high one.
_LONGEST_STEP, _WIDEST_BATCH = 2100, 130
# The most that the toolkit asks for.
_MOST_ROWS = 64
_FILLER_TOKENS, _MOST_FILLERS = 257, 160
_CHURN_PERIODS, _CHURN_CYCLES = 4, 45


def check_widths(variant):
    sequence, other = variant.sequence(), variant.sequence()
    for id_range in ((400, 2**16), (2**16, variant.info.vocab_size)):
        variant.id_range = id_range
        for count in (1, 1, 5, 131):
            variant.grow(f"ids from {variant.id_range[0]} on", (sequence, count), rows=9)
        variant.grow("a batch", (sequence, 1), (other, 1))


def check_long_sequence(variant):
    sequence = variant.sequence()
    variant.grow("the longest step", (sequence, min(variant.runner.step_tokens, _LONGEST_STEP)))
    variant.end(sequence)
    sequence = variant.sequence()
    for _ in range(135):
        variant.grow("decoding", (sequence, 1))
    for edge in [*(edge for edge in _POWERS if 135 < edge < variant.most_tokens), variant.most_tokens]:
        while not variant.info.prefill_from_zero and len(sequence.ids) < edge - 500:
            variant.grow("prefill in chunks", (sequence, 300))
        variant.grow_to("prefill in chunks", sequence, edge - 2)
        for _ in range(4):
            variant.grow("decoding", (sequence, 1))


def check_step_sizes(variant):
    for count in (*range(2, 20), *_around([24, 32, 48, 64, 96, 128, 256, 512])):
        if count <= min(variant.runner.step_tokens, variant.most_tokens):
            sequence = variant.sequence()
            variant.grow(f"a first step of {count}", (sequence, count), rows=_MOST_ROWS)
            variant.grow(f"a later step of {count}", (sequence, count), rows=min(count // 2, _MOST_ROWS - 1))
            variant.grow(f"decoding after steps of {count}", (sequence, 1))
            variant.end(sequence)


def check_forks(variant):
    """Each fork is made from the one before it, so they also form a long chain."""
    parent = variant.sequence()
    for length in _lengths(variant):
        variant.truncate(parent, length - 1)
        variant.grow_to("before the fork", parent, length)
        fork = variant.fork(parent)
        for count in (1, 2):
            variant.grow(f"a fork at {length}, and its parent", (fork, count), (parent, count))
        variant.end(parent)
        parent = fork
    variant.end_sequences()
    variant.grow("before the forks", (parent := variant.sequence(), 75))
    family = [parent, *(variant.fork(parent) for _ in range(17))]
    for count in (1, 2):
        variant.grow("one of many forks", *((sequence, count) for sequence in family))


def check_rewinds(variant):
    lengths = _lengths(variant)
    sequence = variant.sequence(lengths)
    while len(sequence.ids) < lengths[-1] + 3:
        variant.grow("before the rewinds", (sequence, 512), rows=1)
    for length in reversed(lengths):
        what = f"{len(sequence.ids)} tokens rewound to {length}"
        variant.truncate(sequence, length)
        for count in (1, 2):
            variant.grow(what, (sequence, count))
    for length, dropped in itertools.product((65, 128, 256, 321), (1, 2, 16, 64, 128, 256)):
        if dropped < length < variant.most_tokens:
            variant.grow_to("growing again after a rewind", sequence, length)
            for kept in (length - dropped // 2, length - dropped):  # Twice, with no step between.
                variant.truncate(sequence, kept)
            variant.grow(f"{length} tokens rewound by {dropped}", (sequence, 1))


def check_wide_batches(variant):
    width = min(variant.runner.most_steps, _WIDEST_BATCH)
    sequences = [variant.sequence() for _ in range(width)]
    variant.grow("a batch of prompts", *((s, 1 + 7 * index % 23) for index, s in enumerate(sequences)))
    for size in (*range(2, 11), *_around([16, 32, 64]), width):
        if size <= width:
            variant.grow(f"a batch of {size}", *((sequence, 1) for sequence in sequences[-size:]))


def check_lasting_batches(variant):
    rng, lengths = np.random.default_rng(0), (3, 250, 60, 1000, 120)
    live = [variant.sequence() for _ in lengths[: variant.runner.most_steps]]
    for sequence, length in zip(live, lengths, strict=False):
        variant.grow("a prompt", (sequence, min(length, variant.most_tokens // 2)))
    for step in range(1, 71):
        variant.grow(f"step {step} of one batch", *((sequence, 1) for sequence in live))
    for step in range(24):
        if step % 4 == 0:  # One leaves, and a new one or a fork takes its place.
            joining = variant.fork(live[-1]) if step % 8 else variant.sequence()
            variant.end(live.pop(0))
            live.append(joining)
        rng.shuffle(live)
        counts = rng.choice([0, 1, 1, 1, 1, 5, 70], len(live)).tolist()
        variant.grow("a batch that changes", *zip(live, counts, strict=True), rows=5)


def check_full_pool(variant):
    """Fills the pool, if it is fixed. Each step that it refuses is tried again after an eviction."""
    witness, count = variant.sequence(), min(_FILLER_TOKENS, variant.most_tokens // 2)
    refusals = variant.runner.refusals
    for _ in range(_MOST_FILLERS):
        steps = (witness, 1), (latest := variant.sequence(), count)
        variant.grow("filling the pool", *steps, rows=1, only_if_refused=True)
        if variant.runner.refusals > refusals + 3:
            break
    else:
        variant.grow("among many caches", (witness, 1), (latest, 1))
        return
    live = [witness, latest]
    for step in range(72):  # Now forks and single tokens meet the end of the pool.
        if step % 12 == 0:
            live = [*live[-2:], variant.fork(live[-1])]
        variant.grow("in a full pool", *((sequence, 1) for sequence in live))
    for count in (3, 16, 33, 64, 100):
        variant.grow("in a full pool", *((sequence, count) for sequence in live))


def check_churn(variant):
    """A fixed pool that leaks runs out. Any other leak shows in Python's allocations or the process's."""
    count = min(_FILLER_TOKENS, variant.most_tokens // 2)
    info = variant.info
    cache_bytes = count * info.cache_bytes_per_token + info.state_bytes + info.ring_bytes
    samples = []
    tracemalloc.start()
    try:
        for _ in range(_CHURN_PERIODS):
            for cycle in range(_CHURN_CYCLES):
                sequence, options = variant.sequence([count - 40]), {"rows": 1, "only_if_refused": cycle > 0}
                variant.grow("after many caches have closed", (sequence, count), **options)
                fork = variant.fork(sequence)
                variant.truncate(sequence, count - 40)
                variant.grow("after many caches have closed", (sequence, 1), (fork, 1), **options)
                for each in (sequence, fork)[:: 1 if cycle % 2 else -1]:
                    variant.end(each)
            gc.collect()
            samples.append((tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss))
    finally:
        tracemalloc.stop()
    # An allocator may grow for a while. A leak grows in every period.
    leaked = np.diff(samples, axis=0).min(axis=0).max() // _CHURN_CYCLES
    require(
        leaked < max(cache_bytes // 2, 2**14),
        f"memory grows by {leaked} bytes for each closed cache, which held {cache_bytes}",
    )


def _around(edges):
    return [edge + offset for edge in edges for offset in (-1, 0, 1)]


def _lengths(variant):
    return [length for length in _around(_PAGE_EDGES) if length + 3 <= variant.most_tokens]
