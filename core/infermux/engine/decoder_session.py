"""The session of a `DecoderEngine`. It owns the history, and the worker makes the cache follow that."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Self, TypeVar

from infermux.contract.errors import CancelledError, InputError, UnsupportedFeatureError
from infermux.contract.protocols import Floats
from infermux.contract.settings import SessionOptions
from infermux.engine import scoring
from infermux.engine.caches import Slot
from infermux.engine.chat import ChatHistory
from infermux.engine.generation import Plan, Writer
from infermux.engine.history import History, RawHistory
from infermux.engine.jobs import End, Job, Steps
from infermux.engine.session import BaseSession
from infermux.engine.token_writer import token_writers
from infermux.text.template import ChatTemplate

if TYPE_CHECKING:
    from infermux.engine.decoder_engine import DecoderEngine

T = TypeVar("T")


class DecoderSession(BaseSession):
    def __init__(self, engine: "DecoderEngine", options: SessionOptions) -> None:
        self._assets = engine._assets
        self._caches = engine._caches
        self._rows_a_step = engine._rows_a_step
        self._now = datetime.now()
        super().__init__(engine, options)
        self._slot = Slot()
        release = functools.partial(self._caches.release, self._slot)
        self._free_cache = weakref.finalize(self, self._worker.post, release)
        if options.chat_template:
            self._template()  # A wrong one is refused at once.

    def size_in_tokens(self, text: str) -> int:
        return len(self.engine.tokenizer.encode(text))

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        scored = self._limits.parse_ids(ids)
        with self._guard.held():
            self._limits.require_room(len(self._history.ids) + len(scored))
            if len(scored) > scoring.MAX_SCORED_IDS:
                raise InputError(
                    f"next_logprobs takes up to {scoring.MAX_SCORED_IDS} ids, not {len(scored)}. "
                    "Score a part, add it with add_tokens, and go on."
                )
            steps = functools.partial(
                scoring.score,
                history=self._history.ids,
                ids=scored,
                slot=self._slot,
                rows=self._rows_a_step,
                width=self._limits.vocab_size,
            )
            logprobs: Floats | None = self._run(steps)
            if logprobs is None:
                raise CancelledError("next_logprobs was cancelled.")
            return logprobs

    def _empty_history(self, *, is_chat: bool) -> History:
        tokenizer = self._assets.tokenizer
        bos_id = tokenizer.bos_id if self._assets.adds_bos else None
        if is_chat:
            return ChatHistory(tokenizer=tokenizer, bos_id=bos_id, template=self._template())
        return RawHistory(tokenizer=tokenizer, bos_id=bos_id)

    def _inherit(self, parent: Self) -> None:
        self._now, history = parent._now, parent._history
        ours, theirs = ((s._options.chat_template, s._options.template_kwargs) for s in (self, parent))
        if isinstance(history, ChatHistory) and ours != theirs:
            history = history.with_template(self._template())
        self._keep(history)

    def _writers(self, plan: Plan) -> Sequence[Writer]:
        return token_writers(plan, self._caches, self._slot)

    def _prefill(self, clone: Self | None) -> None:
        copy = clone._slot if clone else None
        self._run(
            functools.partial(
                scoring.prefill, ids=self._history.ids, caches=self._caches, slot=self._slot, copy=copy
            )
        )

    def _release(self) -> None:
        self._free_cache()

    def _run(self, steps: Callable[[Job[T]], Steps]) -> T | None:
        job = Job(steps, self._worker.wake)
        self._guard.watch(job)
        try:
            self._worker.submit(job)
            result = job.take()
        finally:
            job.cancel()
        if not isinstance(result, End):
            return result
        if result.error is not None:
            raise result.error
        return None

    def _template(self) -> ChatTemplate:
        assets = self._assets
        source = self._options.chat_template or assets.chat_template
        if source is None:
            raise UnsupportedFeatureError(
                f"{self.engine.info.model} has no chat template. Set chat_template, or give it raw text "
                "with add_query_chunk (infermux run --raw)."
            )
        variables = {**assets.template_variables, **(self._options.template_kwargs or {})}
        return ChatTemplate(source, variables, self._now)
