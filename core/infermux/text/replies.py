"""Tells a reply's reasoning, answer and tool calls apart, whole or as it grows."""

from collections.abc import Sequence

import attrs

from infermux.contract.results import Message, ToolCall
from infermux.text.calls import CallFormat

THINK, END_THINK = "<think>", "</think>"


@attrs.frozen(kw_only=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    #: How many trailing characters may yet turn out to be markup.
    undecided: int = 0


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """The markup that a reply may hold. By default there is none, as in a raw session."""

    reads_thoughts: bool = False
    #: The prompt ends inside the reasoning.
    is_thinking: bool = False
    #: The model is known to reason, so a constraint leaves room for that.
    may_think: bool = False
    #: Set where the model may call `tool_names`.
    calls: CallFormat | None = None
    tool_names: Sequence[str] = ()
    #: The reply's place in its chat, which makes the ids of its calls unique.
    position: int = 0

    @property
    def markers(self) -> list[str]:
        """What must be spelt out in a reply even where it is a control token."""
        thoughts = [THINK, END_THINK] if self.reads_thoughts else []
        return [*thoughts, *(self.calls.markers if self.calls else ())]

    def split(self, reply: str, *, is_over: bool, is_whole: bool = False) -> Parts:
        """Until the reply `is_over` its parts only grow. Only one that `is_whole` can hold calls."""
        reasoning, start = "", reply.lstrip()
        if self.reads_thoughts and THINK.startswith(start) and not is_over:
            return Parts(undecided=len(reply))
        if self.is_thinking or (self.reads_thoughts and start.startswith(THINK)):
            reasoning, closed, reply = start.removeprefix(THINK).lstrip().partition(END_THINK)
            if not closed:
                sure = (reasoning if is_over else _before_any_start_of(END_THINK, reasoning)).rstrip()
                return Parts(reasoning=sure, undecided=0 if is_over else len(reasoning) - len(sure))
            reasoning, reply = reasoning.rstrip(), reply.lstrip("\n")
        if self.calls is None:
            return Parts(reasoning=reasoning, text=reply)
        return attrs.evolve(self._split_answer(self.calls, reply, is_over, is_whole), reasoning=reasoning)

    def message(self, reply: str, *, is_whole: bool) -> Message:
        parts = self.split(reply, is_over=True, is_whole=is_whole)
        return Message(
            role="assistant", content=parts.text, reasoning=parts.reasoning, tool_calls=parts.tool_calls
        )

    def _split_answer(self, calls: CallFormat, answer: str, is_over: bool, is_whole: bool) -> Parts:
        at = 0 if calls.marker_is_optional and answer.lstrip().startswith("{") else answer.find(calls.marker)
        if at >= 0 and is_whole:
            found, after = calls.read(answer[at:], self.tool_names, self.position)
            if found:
                return Parts(text="\n".join(filter(None, [answer[:at].rstrip(), after])), tool_calls=found)
        if is_over:
            return Parts(text=answer)  # What is not a sound call stays text.
        if at >= 0:
            return Parts(text=answer[:at].rstrip())
        sure = _before_any_start_of(calls.marker, answer).rstrip()
        return Parts(text=sure, undecided=len(answer) - len(sure))


class ReplyReader:
    """Gives what each further piece of a reply adds to its parts."""

    def __init__(self, format: ReplyFormat, so_far: str) -> None:
        self._format = format
        self._has_markup = bool(format.markers)
        self._reply = so_far
        self._given = format.split(so_far, is_over=True)

    def push(self, piece: str, *, is_over: bool, is_whole: bool) -> Parts:
        if not self._has_markup:
            return Parts(text=piece)
        self._reply += piece
        given, parts = self._given, self._format.split(self._reply, is_over=is_over, is_whole=is_whole)
        self._given = Parts(
            reasoning=_further(given.reasoning, parts.reasoning), text=_further(given.text, parts.text)
        )
        return Parts(
            reasoning=_added(given.reasoning, self._given.reasoning),
            text=_added(given.text, self._given.text),
            tool_calls=parts.tool_calls,
            undecided=parts.undecided,
        )


def _before_any_start_of(marker: str, text: str) -> str:
    size = next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
    return text[: len(text) - size]


def _further(given: str, now: str) -> str:
    """A reply that was cut short gave out its undecided end, so `given` may be ahead."""
    return given if given.startswith(now) else now


def _added(before: str, after: str) -> str:
    return after[len(before) :] if after.startswith(before) else after
