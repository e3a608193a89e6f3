"""The source over a `Decoder`. The session owns the history, and the worker makes a cache follow that."""

import functools
import weakref
from collections.abc import Callable
from typing import Self

import attrs

from infermux.contract.errors import CancelledError, InputError, UnsupportedFeatureError
from infermux.contract.protocols import Floats
from infermux.contract.vision import Vision
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.generation.routines import MAX_SCORED_IDS, Routines
from infermux.engine.history.chat import ChatHistory
from infermux.engine.history.raw import History, RawHistory
from infermux.engine.sources.source import Run, Setup, Source
from infermux.engine.worker.queries import Slot
from infermux.text.assets import TextAssets
from infermux.text.formats.dialect import Hints
from infermux.text.template import ChatTemplate


@attrs.frozen(kw_only=True)
class PromptMaker:
    """What a model's prompts are made of."""

    model: str
    assets: TextAssets
    vision: Vision | None
    hints: Hints

    def template(self, setup: Setup) -> ChatTemplate:
        assets, own = self.assets, setup.options.chat_template
        source = own or assets.chat_template
        if source is None:
            raise UnsupportedFeatureError(
                f"{self.model} has no chat template. Set chat_template, or give it raw text "
                "with add_query_chunk (infermux run --raw)."
            )
        variables = {**assets.template_variables, **(setup.options.template_kwargs or {})}
        tool_source = None if own else assets.tool_template
        # What the model's files state is about their own template.
        hints = attrs.evolve(self.hints, stated=None) if own else self.hints
        return ChatTemplate(
            source, variables, setup.started, tool_source, self.vision, hints, setup.options.thinking
        )

    def require_usable(self, setup: Setup) -> None:
        if setup.options.tools:
            self.template(setup).require_calling()
        elif setup.options.chat_template:
            self.template(setup)


class DecoderSource(Source):
    def __init__(
        self, prompts: PromptMaker, routines: Routines, slot: Slot, give_back: Callable[[], object]
    ) -> None:
        """`give_back` frees the slot's cache. It is also called if the session is merely dropped."""
        self._prompts = prompts
        self._routines = routines
        self._slot = slot
        self._give_back = weakref.finalize(self, give_back)

    def empty_history(self, setup: Setup, *, is_chat: bool) -> History:
        tokenizer = self._prompts.assets.tokenizer
        bos_id = tokenizer.bos_id if self._prompts.assets.adds_bos else None
        if is_chat:
            template, tools = self._prompts.template(setup), setup.options.tools or ()
            return ChatHistory(tokenizer=tokenizer, bos_id=bos_id, template=template, tools=tools)
        return RawHistory(tokenizer=tokenizer, bos_id=bos_id)

    def inherited(self, history: History, parent: Setup, setup: Setup) -> History:
        if isinstance(history, ChatHistory):
            tools = history.tools if setup.options.tools == parent.options.tools else setup.options.tools
            template = self._prompts.template(setup)
            if setup.options.thinking == parent.options.thinking:
                template = attrs.evolve(template, thinking=history.template.thinking)
            if (template, tools or ()) != (history.template, history.tools):
                return attrs.evolve(history, tools=tools or ()).with_template(template)
        return history

    def start(self, report: Report, *, plan: Plan) -> Start:
        return self._routines.start(report, plan=plan, slot=self._slot)

    def prefill(self, history: History, run: Run, clone: Self | None) -> None:
        if clone is None or clone._slot.adapter is self._slot.adapter:
            copy = clone._slot if clone else None
            run(functools.partial(self._routines.prefill, history=history, slot=self._slot, copy=copy))

    def score(self, history: History, ids: list[int], run: Run) -> Floats:
        if len(ids) > MAX_SCORED_IDS:
            raise InputError(
                f"next_logprobs takes up to {MAX_SCORED_IDS} ids, not {len(ids)}. "
                "Score a part, add it with add_tokens, and go on."
            )
        logprobs: Floats | None = run(
            functools.partial(self._routines.score, history=history, ids=ids, slot=self._slot)
        )
        if logprobs is None:
            raise CancelledError("next_logprobs was cancelled.")
        return logprobs

    def close(self) -> None:
        self._give_back()
