"""Makes the decoder's `forward` calls, and notes in the slots and the queries what each computed."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from infermux.contract.decoder import Cache, Step
from infermux.contract.protocols import Floats
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.pictures import Pictures
from infermux.engine.worker.queries import ImageRow, Query
from infermux.engine.worker.rules import Share

_FLOAT32 = np.dtype(np.float32)


def forward(shares: Sequence[Share], caches: Caches, pictures: Pictures | None) -> float:
    """Gives the seconds that the runtime took."""
    with caches.typed_errors:
        steps = [_step(share, caches, pictures) for share in shares]
        started = time.perf_counter()
        results = caches.decoder.forward(steps)
        seconds = time.perf_counter() - started
        for share, step, logits in zip(shares, steps, results, strict=True):
            _accept(share.query, step, logits, caches)
    return seconds


def forward_last_token(query: Query, caches: Caches) -> None:
    """`forward` for one query that lacks only a sampled token."""
    step: Step[Any] = Step(cache=query.slot.cache, tokens=query.ids[-1:], logit_rows=1)  # type: ignore[arg-type]
    with caches.typed_errors:
        started = time.perf_counter()
        (logits,) = caches.decoder.forward([step])
        query.runtime_seconds = time.perf_counter() - started
        _accept(query, step, logits, caches)


def _step(share: Share, caches: Caches, pictures: Pictures | None) -> Step[Cache]:
    query, held = share.query, len(share.query.slot.ids)
    cache, keys = caches.open(query.slot), query.ids[held : held + share.count]
    rows = query.rows if share.count == query.missing else 0
    if pictures is None or ImageRow not in map(type, keys):
        return Step(cache=cache, tokens=keys, logit_rows=rows)  # type: ignore[arg-type]
    tokens = [key.token_id if isinstance(key, ImageRow) else key for key in keys]
    return Step(cache=cache, tokens=tokens, logit_rows=rows, embeddings=pictures.embeddings(keys))


def _accept(query: Query, step: Step[Cache], logits: Floats, caches: Caches) -> None:
    slot = query.slot
    slot.ids += query.ids[len(slot.ids) : len(slot.ids) + len(step.tokens)]
    if step.logit_rows:
        if logits.shape != (expected := (step.logit_rows, caches.info.vocab_size)):
            raise ValueError(f"it gave logits of shape {logits.shape}, not {expected}.")
        # The decoder may reuse its buffer, but a transient query is read before the next `forward`.
        is_usable = query.is_transient and logits.dtype is _FLOAT32
        query.logits = logits if is_usable else np.array(logits, _FLOAT32)
        if query.is_prompt:
            slot.prompt_logits, slot.prompt_length = query.logits, len(slot.ids)
