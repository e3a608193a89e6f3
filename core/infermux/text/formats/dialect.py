"""All that is known of one chat template and its model's replies. Each part is learnt when first needed."""

import functools
import re
from collections.abc import Sequence

import attrs

from infermux.contract.replies import CallFormat, ReplyFormat
from infermux.contract.results import Message, ToolCall
from infermux.text.formats.atoms import common_end, common_start
from infermux.text.formats.built_in import BUILT_IN, HERMES
from infermux.text.formats.learning_calls import (
    NAMES,
    TOOLS,
    known_calls,
    learn_calls,
    reads,
    reads_back,
)
from infermux.text.formats.learning_thoughts import (
    Switch,
    learn_empty_thoughts,
    learn_switch,
    learn_thoughts,
    takes_thoughts_as_part,
    without_empty_thoughts,
)
from infermux.text.reading.markup import THINK
from infermux.text.spelling import TAG, marker_of
from infermux.text.templates.probing import ANSWER, THOUGHT, USER, Renderer
from infermux.text.templates.shaping import Habits, turns_of

_RESULT = "Qzresult"
_SHAPES = [
    Habits(arguments_as_text=as_text, has_null_content=is_null)
    for is_null in (False, True)
    for as_text in (False, True)
]


@attrs.frozen(kw_only=True)
class Hints:
    """What is known of a model's replies apart from its template."""

    #: From its tokenizer's `response_template`.
    stated: ReplyFormat | None = None
    #: From `infermux_reply_formats`. Each applies where the template shows one of its signs.
    plugged: tuple[ReplyFormat, ...] = ()
    #: How its end tokens are spelt.
    ends: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Calling:
    #: None if the template writes calls in a way that cannot be read back.
    formats: tuple[CallFormat, ...]
    habits: Habits
    #: The template does not show the tools, so they are described in a system turn.
    needs_description: bool
    #: The model knows the format only from that description.
    is_prompted: bool = False


class Dialect:
    def __init__(self, renderer: Renderer, hints: Hints) -> None:
        self._renderer = renderer
        self._hints = hints
        signed = (one for one in hints.plugged if any(sign in renderer.source for sign in one.signs))
        self._known = [*filter(None, [hints.stated]), *signed]

    @functools.cached_property
    def switch(self) -> Switch:
        return learn_switch(self._renderer)

    @functools.cached_property
    def habits(self) -> Habits:
        """For a chat without calls."""
        return Habits(thoughts_as_part=takes_thoughts_as_part(self._renderer))

    @functools.cached_property
    def thoughts(self) -> tuple[str, str] | None:
        known = next((one.thoughts for one in self._known if one.thoughts), None)
        return known or learn_thoughts(self._renderer, self.habits, self.switch)

    @functools.cached_property
    def format(self) -> ReplyFormat:
        """Without its calls."""
        prompt = self._renderer.after_question()
        before, found, ending = self._answer_turn().partition(ANSWER)
        opening = self._written(before, prompt) if found and prompt.strip() else ""
        # Tags that close the answer, and not yet the turn.
        closings = TAG.findall(
            ending[: min((ending.find(e) for e in self._hints.ends if e in ending), default=0)]
        )
        closings = closings or TAG.findall(ending)[: bool(TAG.fullmatch(opening) and TAG.match(ending))]
        ignored = [*(marker for one in self._known for marker in one.ignored), *closings]
        return ReplyFormat(
            name=self._known[0].name if self._known else "learnt",
            thoughts=self.thoughts or THINK,
            answer_opening=next((one.answer_opening for one in self._known if one.answer_opening), opening),
            ignored=tuple(marker for marker in ignored if marker not in self._hints.ends),
        )

    @functools.cached_property
    def shows_first_system(self) -> bool:
        return ANSWER in self._renderer.attempt([{"role": "system", "content": ANSWER}, USER])

    @functools.cached_property
    def shows_later_system(self) -> bool:
        earlier = [{"role": "system", "content": "A"}, USER, {"role": "assistant", "content": "B"}]
        return ANSWER in self._renderer.attempt([*earlier, {"role": "system", "content": ANSWER}, USER])

    @functools.cached_property
    def calling(self) -> Calling:
        shows_tools = NAMES[0] in self._renderer.attempt([USER], TOOLS)
        texts = {habits: self._turn_of(known_calls(1), habits) for habits in _SHAPES}
        shapes = [habits for habits, text in texts.items() if _has_arguments(text)]
        if shapes:
            habits = self._habits_of(min(shapes, key=lambda shape: _flaws(texts[shape])))
            formats = tuple(map(self._before_the_end, self._formats_written(habits)))
            return Calling(formats=formats, habits=habits, needs_description=not shows_tools)
        if shows_tools and "tool_calls" in self._renderer.source and not any(texts.values()):
            return Calling(formats=(), habits=self.habits, needs_description=False)  # It fails on any call.
        known = next((one.calls for one in self._known if one.calls), ())
        habits = attrs.evolve(
            self.habits,
            calls_in_text=(known or [HERMES])[0],
            results_in_words=not known,
            empty_thoughts=learn_empty_thoughts(self._renderer, self.thoughts or THINK, self.switch),
        )
        habits = attrs.evolve(habits, results_as_user=not (known and self._shows_results(habits)))
        formats = (known or (HERMES,)) if self._shows_results(habits, with_tools=bool(known)) else ()
        return Calling(
            formats=tuple(map(self._before_the_end, formats)),
            habits=habits,
            needs_description=not (known and shows_tools),
            is_prompted=not known,
        )

    def _before_the_end(self, format: CallFormat) -> CallFormat:
        """Without the end token that closes it, which a reply's text never holds."""
        for end in self._hints.ends:
            if format.call.endswith(end):
                format = attrs.evolve(format, call=format.call.removesuffix(end), closing="")
            format = attrs.evolve(format, closing=format.closing.partition(end)[0])
        return format

    def _habits_of(self, shape: Habits) -> Habits:
        def writes(message: Message, habits: Habits = shape) -> bool:
            result = Message(role="tool", content=_RESULT, tool_call_id=message.tool_calls[0].id)
            return bool(self._renderer.after_question(*turns_of([message, result], habits), tools=TOOLS))

        (call,) = known_calls(1)
        plain = Message(role="assistant", content="", tool_calls=[call])
        long_id = attrs.evolve(plain, tool_calls=[attrs.evolve(call, id="call_" + "a" * 24)])
        habits = attrs.evolve(
            shape,
            thoughts_as_part=self.habits.thoughts_as_part,
            has_strict_ids=writes(plain) and not writes(long_id),
            is_one_a_turn=NAMES[1] not in self._turn_of(known_calls(2), shape),
            thinks_or_speaks=writes(plain)
            and not writes(attrs.evolve(plain, content=ANSWER, reasoning=THOUGHT)),
        )
        return attrs.evolve(habits, results_as_user=not self._shows_results(habits))

    def _shows_results(self, habits: Habits, *, with_tools: bool = True) -> bool:
        calls = known_calls(1)
        messages = [
            Message(role="assistant", content="", tool_calls=calls),
            Message(role="tool", content=_RESULT, tool_call_id=calls[0].id),
        ]
        return _RESULT in self._renderer.after_question(
            *turns_of(messages, habits), tools=TOOLS if with_tools else ()
        )

    def _formats_written(self, habits: Habits) -> tuple[CallFormat, ...]:
        """The template's own spelling comes first, since it is exact to the last space."""
        spell, count = functools.partial(self._spell, habits=habits), 1 if habits.is_one_a_turn else 2
        learnt = learn_calls(spell, count)
        formats = [learnt, *self._after_text(learnt, habits)] if learnt else []
        for one in self._known:
            # Built-in formats have loose signs, so those must read back what the template writes.
            if one.calls and (one not in BUILT_IN or reads_back(one.calls, spell, count)):
                formats += one.calls
        return tuple(dict.fromkeys(formats))

    def _after_text(self, format: CallFormat, habits: Habits) -> list[CallFormat]:
        """A format without a marker may have one where an answer comes first."""
        calls = known_calls(1)
        text = "" if marker_of(format) else self._spell(calls, habits, ANSWER).partition(ANSWER)[2]
        marked = attrs.evolve(format, opening=text.removesuffix(self._spell(calls, habits)) + format.opening)
        return [marked] if marker_of(marked) and reads([marked], ANSWER + text, calls, ANSWER) else []

    def _spell(self, calls: Sequence[ToolCall], habits: Habits, answer: str = "") -> str:
        """What the model writes of a turn: from the end of its prompt up to its end token."""
        text, prompt = self._turn_of(calls, habits, answer), self._renderer.after_question(tools=TOOLS)
        before, _, ending = self._answer_turn(with_tools=True).partition(ANSWER)
        start = (
            prompt
            if text.startswith(prompt)
            else max(prompt, before, key=lambda s: len(common_start(s, text)))
        )
        text = self._written(text, start)
        text = text.removesuffix(common_end(text, ending))
        for end in self._hints.ends:
            text = text.partition(end)[0]
        last = text.rfind(calls[-1].name)
        closers = [at for tag in TAG.findall(ending) if (at := text.find(tag, last)) > 0]
        return text[: min(closers, default=None)].rstrip()

    def _written(self, text: str, prompt: str) -> str:
        return without_empty_thoughts(text.removeprefix(common_start(prompt, text)), self.thoughts or THINK)

    def _turn_of(self, calls: Sequence[ToolCall], habits: Habits, answer: str = "") -> str:
        message = Message(role="assistant", content=answer, tool_calls=list(calls))
        return self._renderer.after_question(*turns_of([message], habits), tools=TOOLS)

    def _answer_turn(self, *, with_tools: bool = False) -> str:
        turn = {"role": "assistant", "content": ANSWER}
        return self._renderer.after_question(turn, tools=TOOLS if with_tools else ())


def _has_arguments(text: str) -> bool:
    """Whether the known call shows at all, even if only in part."""
    return bool(re.search("Qzvalue|qzid0000a", text)) or (NAMES[0] in text and NAMES[1] not in text)


def _flaws(text: str) -> tuple[bool, bool]:
    """A template that wants the arguments in another shape drops them, or prints a Python dict."""
    return "Qzvalue" not in text, "': 'Qzvalue'" in text
