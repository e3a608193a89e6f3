"""Markers for thoughts, the switch and the budget, and going on with a message."""

import pytest
from dialects import CHANNELS, TOOLS, each, hermes_call, template
from puppet import calls_of, chat, prompt_of, say, say_streamed

import infermux

_CALL = each(hermes_call("{{ f.arguments | tojson }}", "{{ f.name }}"))


def thinker(opening, closing, key="reasoning_content", prompt=""):
    return template(_CALL, f"{{% if m.{key} %}}{opening}{{{{ m.{key} }}}}{closing}{{% endif %}}", prompt)


_THINKER = thinker("<think>\n", "\n</think>\n\n")
_OPENS = thinker("<think>\n", "\n</think>\n\n", prompt="<think>\n")
# It writes neither calls nor thoughts, as SmolLM3's does not.
_TEXT_ONLY = (
    "{% set start = '<think>\n\n</think>\n' if enable_thinking is false else '' %}"
    "Put calls to {{ tools }} in <tool_call>.{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ start if m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ start }}{% endif %}"
)


@pytest.mark.parametrize(
    ("opening", "closing", "key"),
    [
        ("[THINK]", "[/THINK]", "reasoning_content"),
        ("<plan>", "</plan>", "thinking"),
        ("<|q|>why\n", "<|sep|>", "reasoning"),
    ],
)
@pytest.mark.parametrize("constraint", [{}, {"regex": "Y.*s"}])
def test_any_markers_and_any_key(any_engine, opening, closing, key, constraint):
    session = chat(any_engine, chat_template=thinker(opening, closing, key))
    response = say_streamed(session, f"{opening}Hm.{closing}Yes", **constraint)
    assert (response.reasoning, response.text, response.num_reasoning_tokens) == ("Hm.", "Yes", 3)
    session.add_message("user", "Sure?")
    session.add_message("assistant", "No", reasoning="Well.")
    assert f"{opening}Hm.{closing}Yes" in prompt_of(session)
    assert f"{opening}Well.{closing}No" in prompt_of(session)


@pytest.mark.parametrize("off", ["enable_thinking is false", "thinking is false", "thinking_budget == 0"])
def test_the_templates_own_switch(engine, off):
    source = thinker("<think>", "</think>", prompt=f"{{{{ '<think></think>' if {off} else '<think>' }}}}")
    session = chat(engine, chat_template=source, thinking=False)
    assert prompt_of(session).endswith("<think></think>")
    assert say(session.clone(thinking=True), "a</think>b").reasoning == "a"
    assert say(session, "a</think>b", thinking=True).reasoning == "a"
    session.add_message("user", "Again")
    assert say(session, "a").text == "a"


@pytest.mark.parametrize("source", [_THINKER, _OPENS, CHANNELS])
def test_thinking_is_turned_off_without_a_switch(engine, source):
    session = chat(engine, chat_template=source)
    response = say(session, "Yes", thinking=False)
    assert (response.reasoning, response.text) == ("", "Yes")
    assert prompt_of(session).count("</think>") + prompt_of(session).count("analysis") == 1


@pytest.mark.parametrize("budget", [0, 1, 4])
@pytest.mark.parametrize("request_", [{}, {"regex": "x+"}])
def test_a_budget(any_engine, budget, request_):
    for source, start in ((_OPENS, ""), (_THINKER, "<think>")):
        session = chat(any_engine, chat_template=source)
        response = say_streamed(session, start + "x" * 30, max_thinking_tokens=budget, **request_)
        assert (response.reasoning, response.num_reasoning_tokens) == ("x" * budget, budget)
        assert set(response.text) == {"x"}
        assert (session.messages[-1].reasoning, session.messages[-1].content) == (
            response.reasoning,
            response.text,
        )


def test_a_budget_cuts_no_character_and_no_marker(engine):
    assert say(chat(engine, chat_template=_OPENS), "很很很", max_thinking_tokens=4).reasoning == "很很"
    response = say(chat(engine, chat_template=_OPENS), "a</think>\n\nb", max_thinking_tokens=4)
    assert (response.reasoning, response.text) == ("a", "b")


def test_a_budget_writes_the_markers_line_breaks(engine):
    session = chat(engine, chat_template=_TEXT_ONLY)
    response = say(session, "<think>" + "x" * 30, max_thinking_tokens=2)
    assert "xx\n</think>\nx" in engine.tokenizer.decode(response.token_ids, skip_special_tokens=False)


def test_thoughts_that_are_closed_twice(any_engine):
    response = say_streamed(chat(any_engine, chat_template=_OPENS), "Hm.</think>\n</think>\nYes")
    assert (response.reasoning, response.text) == ("Hm.", "Yes")


@pytest.mark.parametrize("thinking", [None, True, False])
def test_calls_in_text_follow_empty_thoughts_once(engine, thinking):
    session = chat(engine, chat_template=_TEXT_ONLY, tools=TOOLS, thinking=thinking)
    (call,) = say(session, '<tool_call>{"name": "clock", "arguments": {}}</tool_call>').tool_calls
    session.add_message("tool", "noon", tool_call_id=call.id)
    assert "assistant\n<think>\n\n</think>\n<tool_call>" in prompt_of(session)


def test_a_budget_before_a_forced_call(any_engine):
    session = chat(any_engine, chat_template=_OPENS, tools=TOOLS)
    response = say(session, "x" * 30, max_thinking_tokens=2, tool_choice="clock")
    assert (response.reasoning, calls_of(response)) == ("xx", [("clock", {})])


@pytest.mark.parametrize("source", [template(), _THINKER, _OPENS, CHANNELS])
def test_going_on_with_a_message(engine, source, tmp_path):
    session = chat(engine, chat_template=source)
    session.add_message("assistant", "It is ", reasoning="Hm.")
    whole = prompt_of(session)
    assert say_streamed(session, "late", continue_final_message=True, max_new_tokens=2).text == "la"
    assert prompt_of(session) == whole[: whole.index("It is ")] + "It is la"
    session.save(tmp_path / "chat")
    session = engine.restore_session(tmp_path / "chat")
    assert say(session, "te").text == "te"
    assert say(session, " now", continue_final_message=True).text == " now"
    assert session.messages[1:] == [
        infermux.Message(role="assistant", content="It is late now", reasoning="Hm.")
    ]


def test_going_on_where_the_template_trims(engine):
    session = chat(engine, chat_template=template().replace("m.content", "m.content | trim"))
    session.add_message("assistant", "It is ")
    say(session, " late", continue_final_message=True)
    assert prompt_of(session).startswith(
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nIt is late"
    )


def test_going_on_inside_a_constraint_and_inside_thoughts(engine):
    answering, thinking = (chat(engine, chat_template=_OPENS) for _ in range(2))
    answering.add_message("assistant", "12")
    assert say(answering, "3456", continue_final_message=True, regex="[0-9]{4}").text == "34"
    thinking.add_message("assistant", "", reasoning="So")
    say(thinking, " yes</think>Yes", continue_final_message=True)
    assert thinking.messages[1:] == [infermux.Message(role="assistant", content="Yes", reasoning="So yes")]


def test_thoughts_that_plain_words_mark(engine):
    calls = each('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}', ", ")
    source = "End with [BEGIN FINAL RESPONSE]. " + template(
        f"<tool_calls>[{calls}]</tool_calls>", prompt="Here are my reasoning steps:\n"
    )
    said = 'Hm.\n[BEGIN FINAL RESPONSE]\n<tool_calls>[{"name": "clock", "arguments": {}}]</tool_calls>'
    response = say_streamed(chat(engine, chat_template=source, tools=TOOLS), said + "[END FINAL RESPONSE]")
    assert (response.reasoning, response.text, calls_of(response)) == ("Hm.", "", [("clock", {})])


def test_a_raw_session_takes_no_budget(engine):
    session = engine.create_session()
    session.add_query_chunk("Hello")
    with pytest.raises(infermux.InputError, match="needs a chat"):
        session.predict(max_thinking_tokens=1)
