"""The jobs that compute without sampling."""

import numpy as np

from infermux.contract.protocols import Floats
from infermux.engine.caches import Caches, Query, Slot
from infermux.engine.jobs import Job, Steps
from infermux.sampling.logprobs import log_softmax

MAX_SCORED_IDS = 1024
# Bounds the runtime's buffer of rows times vocabulary.
MAX_ROWS_A_STEP = 64


def prefill(job: Job[None], *, ids: list[int], caches: Caches, slot: Slot, copy: Slot | None = None) -> Steps:
    if ids:
        yield [Query(slot, ids)]
    if copy is not None:
        caches.fork(slot, copy)


def score(
    job: Job[Floats], *, history: list[int], ids: list[int], slot: Slot, rows: int, width: int
) -> Steps:
    logprobs = np.empty((len(ids), width), np.float32)
    for start in range(0, len(ids), rows):
        end = min(start + rows, len(ids))
        query = Query(slot, history + ids[:end], rows=end - start)
        yield [query]
        assert query.logits is not None
        logprobs[start:end] = log_softmax(query.logits)
    job.post(logprobs)
