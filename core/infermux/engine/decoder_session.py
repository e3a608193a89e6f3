"""The session of a `DecoderEngine`. It owns the history, and the worker makes the cache follow that."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar

import attrs

from infermux.contract.errors import CancelledError, InputError, UnsupportedFeatureError
from infermux.contract.protocols import Floats
from infermux.contract.settings import SessionOptions
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.generation.routines import MAX_SCORED_IDS
from infermux.engine.history.chat import ChatHistory
from infermux.engine.history.raw import History, RawHistory
from infermux.engine.session import BaseSession
from infermux.engine.worker.jobs import Job, Routine
from infermux.engine.worker.queries import Slot
from infermux.text.template import ChatTemplate

if TYPE_CHECKING:
    from infermux.engine.decoder_engine import DecoderEngine

T = TypeVar("T")


class DecoderSession(BaseSession):
    def __init__(self, engine: "DecoderEngine", options: SessionOptions) -> None:
        self._assets = engine._assets
        self._vision = engine._vision
        self._decoding = engine._decoding
        super().__init__(engine, options)
        # What is wrong with the options is refused at once.
        if options.tools:
            self._template().require_call_format()
        elif options.chat_template:
            self._template()
        self._slot = Slot(adapter=engine._adapters.read(options.lora_path) if options.lora_path else None)
        keep = functools.partial(engine._prefixes.keep, self._slot)
        self._free_cache = weakref.finalize(self, self._worker.post, keep)

    def size_in_tokens(self, text: str) -> int:
        return len(self.engine.tokenizer.encode(text))

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        scored = self._limits.parse_ids(ids)
        with self._guard.held():
            self._limits.require_room(len(self._history.ids) + len(scored))
            if len(scored) > MAX_SCORED_IDS:
                raise InputError(
                    f"next_logprobs takes up to {MAX_SCORED_IDS} ids, not {len(scored)}. "
                    "Score a part, add it with add_tokens, and go on."
                )
            steps = functools.partial(
                self._decoding.score, history=self._history, ids=scored, slot=self._slot
            )
            logprobs: Floats | None = self._run(steps)
            if logprobs is None:
                raise CancelledError("next_logprobs was cancelled.")
            return logprobs

    def _empty_history(self, *, is_chat: bool) -> History:
        tokenizer = self._assets.tokenizer
        bos_id = tokenizer.bos_id if self._assets.adds_bos else None
        if is_chat:
            tools = self._options.tools or ()
            return ChatHistory(tokenizer=tokenizer, bos_id=bos_id, template=self._template(), tools=tools)
        return RawHistory(tokenizer=tokenizer, bos_id=bos_id)

    def _inherit(self, parent: Self) -> None:
        history = parent._history
        if isinstance(history, ChatHistory):
            tools = history.tools if self._options.tools == parent._options.tools else self._options.tools
            if (template := self._template(), tools or ()) != (history.template, history.tools):
                history = attrs.evolve(history, tools=tools or ()).with_template(template)
        self._keep(history)

    def _start(self, report: Report, *, plan: Plan) -> Start:
        return self._decoding.start(report, plan=plan, slot=self._slot)

    def _prefill(self, clone: Self | None) -> None:
        if clone is None or clone._slot.adapter is self._slot.adapter:
            copy = clone._slot if clone else None
            self._run(
                functools.partial(self._decoding.prefill, history=self._history, slot=self._slot, copy=copy)
            )

    def _release(self) -> None:
        self._free_cache()

    def _run(self, steps: Callable[[Job[T]], Routine]) -> T | None:
        job = Job(steps, self._worker.wake)
        self._guard.watch(job)
        try:
            self._worker.submit(job)
            return job.result()
        finally:
            job.cancel()

    def _template(self) -> ChatTemplate:
        assets, own = self._assets, self._options.chat_template
        source = own or assets.chat_template
        if source is None:
            raise UnsupportedFeatureError(
                f"{self.engine.info.model} has no chat template. Set chat_template, or give it raw text "
                "with add_query_chunk (infermux run --raw)."
            )
        variables = {**assets.template_variables, **(self._options.template_kwargs or {})}
        return ChatTemplate(
            source, variables, self._started, None if own else assets.tool_template, self._vision
        )
