"""Learns from a chat template how its model marks thoughts and answers, and what switches thinking."""

import re
from typing import Any

from infermux.contract.results import Message
from infermux.text.formats.atoms import common_start
from infermux.text.formats.learning_calls import TOOLS, known_calls
from infermux.text.spelling import TAG
from infermux.text.templates.probing import ANSWER, THOUGHT, USER, Renderer
from infermux.text.templates.shaping import Habits, turns_of

#: The variables that turn thinking off and on.
Switch = dict[bool, dict[str, Any]]

# Each variable that templates read, with its values for off and on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "enable_reasoning": (False, True),
    "thinking_mode": ("chat", "thinking"),
    "thinking_budget": (0, -1),
}
_WORD = r"(?i:think|thought|reason)"
_CLOSING_TAG = re.compile(rf"</[\w:]*{_WORD}\w*>|\[/{_WORD}\w*\]|<\|END_{_WORD}\w*\|>|◁/think▷")
_FIRST_TAG = re.compile(rf"\s*(?:{TAG.pattern})\n{{0,2}}")
_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\w*\s*$")


def learn_switch(renderer: Renderer) -> Switch:
    """It has no variables if none changes the prompt."""
    working = [
        name
        for name, values in _SWITCHES.items()
        if name in renderer.source and len({renderer.attempt([USER], **{name: v}) for v in values} - {""}) > 1
    ]
    return {state: {name: _SWITCHES[name][state] for name in working} for state in (False, True)}


def learn_thoughts(renderer: Renderer, habits: Habits, switch: Switch) -> tuple[str, str] | None:
    """From a turn with thoughts, or else from the tags that the template mentions."""
    on = switch[True]
    for calls in ([], known_calls(1)):  # Some write only the thoughts that lead to a call.
        message = Message(
            role="assistant", content="" if calls else ANSWER, reasoning=THOUGHT, tool_calls=calls
        )
        text = renderer.after_question(*turns_of([message], habits), tools=TOOLS if calls else (), **on)
        before, found, after = text.partition(THOUGHT)
        if not found or ANSWER in before:
            continue
        tag = _FIRST_TAG.match(after)
        closing = tag[0] if tag else "" if calls else after.partition(ANSWER)[0]
        prompt = renderer.after_question(**on)
        shared = common_start(prompt, before)
        opening = before.removeprefix(shared).lstrip() or prompt.removeprefix(shared).lstrip()
        if not opening and (last := _LAST_TAG.search(before)):  # The prompt opens them.
            opening = last[0]
        if opening.strip() and closing.strip():
            return opening, closing
    if mentioned := _CLOSING_TAG.search(renderer.source):
        # Without its line breaks, a model does not take the tag that a budget writes for the end.
        spaced = re.search(rf"\n?{re.escape(mentioned[0])}\n*", renderer.after_question(**switch[False]))
        return mentioned[0].replace("/", "").replace("END_", "START_"), (spaced or mentioned)[0]
    return None


def learn_empty_thoughts(renderer: Renderer, thoughts: tuple[str, str], switch: Switch) -> str:
    """As the template writes them at the end of a prompt when thinking is off, if it does."""
    opening, closing = (re.escape(marker.strip()) for marker in thoughts)
    found = re.search(rf"{opening}\s*{closing}\s*\Z", renderer.after_question(**switch[False]))
    return found[0] if found else ""


def takes_thoughts_as_part(renderer: Renderer) -> bool:
    def shows(habits: Habits) -> bool:
        turns = turns_of([Message(role="assistant", content=ANSWER, reasoning=THOUGHT)], habits)
        text = renderer.after_question(*turns)
        return THOUGHT in text and "type" not in text  # Some print any list as it is.

    return "thinking" in renderer.source and not shows(Habits()) and shows(Habits(thoughts_as_part=True))


def without_empty_thoughts(text: str, thoughts: tuple[str, str]) -> str:
    opening, closing = (marker.strip() for marker in thoughts)
    return text.lstrip().removeprefix(opening).lstrip().removeprefix(closing).lstrip()
