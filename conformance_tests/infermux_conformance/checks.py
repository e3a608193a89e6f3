"""What to put a `Variant` through, whatever its architecture. A wrong result raises `AssertionError`."""

import numpy as np

from infermux import Feature
from infermux_conformance.families import SHORT_CONTEXT, SLIDING_WINDOW
from infermux_conformance.runner import require


def check_plain(variant):
    check_positions(variant)
    check_forks_and_rewinds(variant)
    check_together(variant, {}, {}, {})


def check_positions(variant, **spec):
    """Prefill, chunks and decoding, across the families' windows and the chunks of a recurrence."""
    for counts in (
        (3, *[1] * (SLIDING_WINDOW + 2)),
        (SLIDING_WINDOW + 5, 2, 16, *[1] * 4, 7),
        (70, 1, 40, 1, 64, 129, 1),
    ):
        sequence = variant.sequence(**spec)
        for count in counts:
            variant.grow("a new cache", (sequence, count))
        variant.end_sequences()


def check_forks_and_rewinds(variant, **spec):
    room = min(SHORT_CONTEXT, variant.most_tokens)
    lengths = (room - 9, min(room - 9, SLIDING_WINDOW + 2))
    sequence = variant.sequence(lengths, **spec)
    variant.grow("before the fork", (sequence, room - 7), rows=1)
    fork = variant.fork(sequence)
    for count in (1, 3):
        variant.grow("a fork and its parent", (fork, count), (sequence, 1))
    for length in lengths:
        variant.truncate(sequence, length)
        for count in (1, 2):
            variant.grow(f"rewound to {length}", (sequence, count))
    variant.end_sequences()


def check_together(variant, *specs):
    """Caches of different kinds, in one batch if there are batches."""
    sequences = [variant.sequence(**spec) for spec in specs]
    for counts in ((5, 14, 36), (1, 1, 1), (1, 0, 1), (0, 3, 1), (1, 1, 1)):
        variant.grow("unlike caches together", *zip(sequences, counts, strict=False))
    variant.end_sequences()


def check_snapshots(variant):
    """Each snapshot is restored twice in its own cache, and then in a fork after that cache has closed."""
    for length in (1, 2, 17, 64, 131):
        sequence = variant.sequence([length])
        variant.grow("before the snapshot", (sequence, length))
        for count in (1, 150):
            variant.grow("after the snapshot", (sequence, count))
            variant.truncate(sequence, length)
            variant.grow(f"restored to {length}", (sequence, 2))
        fork = variant.fork(sequence)
        variant.grow("a fork's parent", (sequence, 100))
        variant.end(sequence)
        variant.grow("a new cache", (variant.sequence(), 5))
        variant.grow("a fork of a closed parent", (fork, 100))
        variant.truncate(fork, length)
        variant.grow(f"a fork, restored to {length}", (fork, 1))
        variant.end_sequences()


def check_random_calls(variant, count, **spec):
    """Steps, forks, rewinds and closes, in a seeded order, on a few sequences that share their starts."""
    rng, live = np.random.default_rng(0), []
    for _ in range(count):
        live = live or [variant.sequence(range(32, 512, 96), **spec)]
        chosen, action = live[rng.integers(len(live))], rng.random()
        if action < 0.5 or not chosen.ids:
            taking = [sequence for sequence in live if sequence is chosen or rng.random() < 0.5]
            counts = rng.choice([1, 1, 1, 1, 2, 5, 15, 16, 33, 64, 100], len(taking)).tolist()
            variant.grow("after forks, rewinds and closes", *zip(taking, counts, strict=True))
        elif action < 0.75:
            length = len(chosen.ids)
            choices = [length - 1, length - 5, length // 16 * 16, length // 64 * 64, length // 3]
            variant.truncate(chosen, max(1, int(rng.choice(choices))))
        elif action < 0.92 and len(live) < 5:
            live.append(variant.fork(chosen))
        else:
            live.remove(chosen)
            variant.end(chosen)
    variant.end_sequences()


def check_long_context(variant):
    check_positions(variant, long_context=True)
    check_forks_and_rewinds(variant, long_context=True)
    check_together(variant, {"long_context": True}, {}, {"long_context": True})
    check_together(variant, {}, {"long_context": True})


def check_adapters(variant):
    require(Feature.LORA in variant.info.features, "it took supported_lora_ranks but does not declare lora")
    full = {"adapter": variant.adapter()}
    partial = {"adapter": variant.adapter(seed=1, r=2, target_modules=["v_proj", "down_proj"])}
    check_positions(variant, **full)
    check_forks_and_rewinds(variant, **partial)
    check_together(variant, full, {}, partial)
    check_together(variant, partial, partial, full)


def check_embeddings(variant):
    require(Feature.INPUT_EMBEDDINGS in variant.info.features, "it does not declare input_embeddings")
    rng = np.random.default_rng(0)
    sequence = variant.sequence()
    sequence.rows = {
        position: rng.normal(0, 1, 64) for position in (0, 2, 3, 4, 8, 9, 10, 12, 13, 14, 15, 20)
    }
    for count in (7, 1, 1, 3, 4, 1):
        variant.grow("replaced rows", (sequence, count))
    other = variant.sequence()
    other.rows = {position: rng.normal(0, 1, 64) for position in (1, 5)}
    for counts in ((3, 3), (2, 1), (1, 1)):
        variant.grow("replaced rows in a batch", *zip((other, sequence), counts, strict=True))
    # As many as a real picture has. Past its short context, Phi needs a cache made for that.
    picture = variant.sequence(long_context=variant.short_context < variant.most_tokens)
    picture.rows = {position: rng.normal(0, 1, 64) for position in range(3, 300)}
    variant.grow("a picture's rows", (picture, 303))
    variant.end_sequences()
