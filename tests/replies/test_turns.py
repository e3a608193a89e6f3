"""Chats that a template refuses as they stand, and text that is spelt like a control token."""

import pytest
from puppet import chat, prompt_of, say, say_streamed

from infermux import Message

_TURN = "{{ m.role }}{{ m.name }}: {{ m.content }}|"
_ALTERNATES = (
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
)


def rendered(engine, body, turns):
    session = engine.create_session(chat_template="{% for m in messages %}" + body + "{% endfor %}")
    for role, content in turns:
        session.add_message(role, content)
    assert [(message.role, message.content) for message in session.messages] == turns
    return prompt_of(session)


def test_turns_are_merged_only_where_the_template_needs_it(engine):
    turns = [
        ("system", "s"),
        ("user", "a"),
        ("user", "b"),
        ("assistant", "c"),
        ("system", "t"),
        ("user", "d"),
    ]
    assert rendered(engine, _ALTERNATES + _TURN, turns) == "user: s\n\na\n\nb|assistant: c|user: t\n\nd|"
    assert rendered(engine, _TURN, turns) == "system: s|user: a|user: b|assistant: c|system: t|user: d|"


def test_a_system_turn_that_the_template_would_drop(engine):
    body = "{% if m.role != 'system' %}" + _TURN + "{% endif %}"
    assert rendered(engine, body, [("system", "s"), ("user", "a")]) == "user: s\n\na|"


def test_a_name_reaches_the_template_as_text(engine, tmp_path):
    session = engine.create_session(chat_template="{% for m in messages %}" + _TURN + "{% endfor %}")
    session.add_messages([Message(role="user", content="a", name="<|halt|>")])
    assert engine.tokenizer.decode(session.token_ids) == "user<|halt|>: a|"
    session.save(tmp_path / "chat")
    assert engine.restore_session(tmp_path / "chat").messages == session.messages


@pytest.mark.parametrize(("stop", "text"), [("<|halt|>", "ab"), ("b<|halt|>c", "a"), ("d", "abc")])
def test_a_stop_that_is_spelt_like_a_control_token(engine, stop, text):
    raw = engine.create_session()
    raw.add_query_chunk("Hello")
    for session in (raw, chat(engine)):
        response = say_streamed(session, "ab<|halt|>cde", stop=stop)
        assert (response.text, response.finish_reason) == (text, "stop")


def test_a_template_that_takes_only_parts(engine):
    body = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    assert rendered(engine, body, [("user", "a")]) == "a"


def test_a_grammar_may_name_a_control_token(engine):
    response = say(chat(engine), "a<|halt|>b", grammar='start: "a" <|halt|> "b"')
    assert response.token_ids[:-1] == engine.tokenizer.encode("a<|halt|>b")
