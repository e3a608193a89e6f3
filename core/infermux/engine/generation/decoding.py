"""The jobs that a session runs over its engine's decoder: prefilling, scoring, and starting a reply."""

from collections.abc import Callable

import attrs
import numpy as np

from infermux.contract.protocols import Floats
from infermux.engine.generation.drafts import Drafter, Pace
from infermux.engine.generation.images import ImageEmbedder
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.generation.tokens import Speculation, TokenWriter
from infermux.engine.history.raw import History
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.jobs import Job, Steps
from infermux.engine.worker.queries import Query, Slot
from infermux.sampling.logprobs import log_softmax
from infermux.text.constraint import ENGINE, GrammarCompiler

MAX_SCORED_IDS = 1024
# Bounds the runtime's buffer of rows times vocabulary.
MAX_ROWS_A_STEP = 64


@attrs.frozen(kw_only=True)
class Decoding:
    """Every method runs on the worker."""

    caches: Caches
    grammars: GrammarCompiler
    rows_a_step: int
    num_draft_tokens: int
    new_drafter: Callable[[], Drafter]
    images: ImageEmbedder = attrs.Factory(ImageEmbedder)

    def prefill(self, job: Job[None], *, history: History, slot: Slot, copy: Slot | None) -> Steps:
        if history.ids:
            keys, _ = yield from self.images.keys(history)
            yield [Query(slot, keys, is_prompt=True)]
        if copy is not None:
            self.caches.fork(slot, copy)

    def score(self, job: Job[Floats], *, history: History, ids: list[int], slot: Slot) -> Steps:
        keys, _ = yield from self.images.keys(history)
        logprobs = np.empty((len(ids), self.caches.info.vocab_size), np.float32)
        for start in range(0, len(ids), self.rows_a_step):
            end = min(start + self.rows_a_step, len(ids))
            query = Query(slot, [*keys, *ids[:end]], rows=end - start, horizon=len(keys) + len(ids))
            yield [query]
            assert query.logits is not None
            logprobs[start:end] = log_softmax(query.logits)
        job.post(logprobs)

    def start(self, report: Report, *, plan: Plan, slot: Slot) -> Start:
        constraint = speculation = None
        if plan.grammar is not None:
            constraint, duration = self.grammars.start(plan.grammar, plan.history.open_reply)
            report.grammar_compile_times.append(duration)
            report.grammar_init_times[ENGINE] = self.grammars.init_time
        keys, report.embedding = yield from self.images.keys(plan.history)
        if self.num_draft_tokens and plan.request.num_responses == 1:  # Several already share their steps.
            speculation = Speculation(self.new_drafter(), Pace(self.num_draft_tokens))
            try:
                yield from speculation.drafter.catch_up(plan.history.ids)
            except BaseException:
                speculation.drafter.close()
                raise
        prompt = Query(slot, keys, is_prompt=True)
        return [
            TokenWriter(plan, index, self.caches, prompt, constraint and constraint.copy(), speculation)
            for index in range(plan.request.num_responses)
        ]
