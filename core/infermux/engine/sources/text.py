"""The source of a runtime that hides its tokens. It keeps nothing, and each reply replays the history."""

from collections.abc import Callable, Iterator
from typing import Self

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.protocols import Floats, Tokenizer
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.generation.text_only import TextWriter
from infermux.engine.history.raw import History
from infermux.engine.history.text import TextHistory, hidden
from infermux.engine.sources.source import Run, Setup, Source


@attrs.frozen
class TextSource(Source):
    tokenizer: Tokenizer
    stream_text: Callable[[Prompt], Iterator[str]]
    prompt_size: Callable[[Prompt], int]

    def empty_history(self, setup: Setup, *, is_chat: bool) -> History:
        return TextHistory(tokenizer=self.tokenizer, bos_id=None, measure=self.prompt_size)

    def inherited(self, history: History, parent: Setup, setup: Setup) -> History:
        return history

    def start(self, report: Report, *, plan: Plan) -> Start:
        yield from ()
        return [TextWriter(plan, index, self.stream_text) for index in range(plan.request.num_responses)]

    def prefill(self, history: History, run: Run, clone: Self | None) -> None:
        pass

    def score(self, history: History, ids: list[int], run: Run) -> Floats:
        raise hidden("next_logprobs")

    def close(self) -> None:
        pass
