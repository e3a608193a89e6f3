"""The routines that a session runs over its engine's decoder: prefilling, scoring, and starting a reply."""

from collections.abc import Callable

import attrs
import numpy as np

from infermux.contract.protocols import Floats
from infermux.engine.generation.drafts import Drafter
from infermux.engine.generation.feed import Feed, Speculation
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.generation.pace import Pace
from infermux.engine.generation.prompts import prompt_query
from infermux.engine.generation.tokens import TokenWriter
from infermux.engine.history.raw import History
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.jobs import Job, Routine
from infermux.engine.worker.queries import Query, Slot
from infermux.sampling.logprobs import log_softmax
from infermux.text.grammars.compiler import ENGINE

MAX_SCORED_IDS = 1024
# Bounds the runtime's buffer of rows times vocabulary.
MAX_ROWS_A_STEP = 64


@attrs.frozen(kw_only=True)
class Routines:
    """Every method runs on the worker."""

    caches: Caches
    rows_a_step: int
    num_draft_tokens: int
    new_drafter: Callable[[], Drafter]

    def prefill(self, job: Job[None], *, history: History, slot: Slot, copy: Slot | None) -> Routine:
        if history.ids:
            yield [self._prompt(history, slot)]
        if copy is not None:
            self.caches.fork(slot, copy)

    def score(self, job: Job[Floats], *, history: History, ids: list[int], slot: Slot) -> Routine:
        prompt = self._prompt(history, slot)
        keys = prompt.ids
        logprobs = np.empty((len(ids), self.caches.info.vocab_size), np.float32)
        for start in range(0, len(ids), self.rows_a_step):
            end = min(start + self.rows_a_step, len(ids))
            query = Query(slot, [*keys, *ids[:end]], rows=end - start, horizon=len(keys) + len(ids))
            query.pictures, query.bookmarks = prompt.pictures, [*prompt.bookmarks, len(keys)]
            yield [query]
            assert query.logits is not None
            logprobs[start:end] = log_softmax(query.logits)
        job.post(logprobs)

    def start(self, report: Report, *, plan: Plan, slot: Slot) -> Start:
        constraint = speculation = None
        if grammar := plan.grammar:
            constraint = grammar.constraint
            report.grammar_compile_times.append(grammar.time)
            report.grammar_init_times[ENGINE] = grammar.init_time
        prompt, count = self._prompt(plan.history, slot), plan.request.num_responses
        if self.num_draft_tokens and count == 1:  # Several already share their steps.
            speculation = Speculation(self.new_drafter(), Pace(self.num_draft_tokens), list(plan.history.ids))
            try:
                yield from speculation.drafter.catch_up(plan.history.ids)
            except BaseException:
                speculation.drafter.close()
                raise
        feeds = [
            Feed(self.caches, prompt, index=index, is_alone=count == 1, speculation=speculation)
            for index in range(count)
        ]
        return [TokenWriter(plan, *entry, constraint and constraint.copy()) for entry in enumerate(feeds)]

    def _prompt(self, history: History, slot: Slot) -> Query:
        return prompt_query(history, slot, self.caches.memory)
