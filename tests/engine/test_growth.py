"""Work grows no faster than the input, and what cannot fit is refused before it is tokenized."""

import random

import pytest

import infermux
from infermux import Message
from infermux.engine.history import log
from infermux.text.tokenizer import JsonTokenizer
from infermux_conformance.checkpoint import TEMPLATE
from infermux_conformance.tool_formats import FORMATS

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
) + TEMPLATE


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that has been tokenized."""
    lengths, encode = [], JsonTokenizer.encode

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(JsonTokenizer, "encode", counting)
    return lengths


def chat(count, roles=("user", "assistant")):
    return [Message(role=roles[at % 2], content=f"{at:04}: the ferry leaves.") for at in range(count)]


def one_by_one(session, messages):
    for message in messages:
        session.add_message(message.role, message.content)


def all_at_once(session, count):
    session.add_messages(chat(count))


def in_a_loop(session, count):
    one_by_one(session, chat(count))


def an_agents_loop(session, count):
    one_by_one(session, [*chat(1), *chat(count, ("assistant", "tool"))])


def chunks(session, count):
    for message in chat(count):
        session.add_query_chunk(message.content)


def rewinding_far(session, count):
    session.add_messages(chat(3))
    length = len(session.token_ids)
    session.add_messages(chat(count)[3:])
    session.rewind(length)


@pytest.mark.parametrize(
    ("add", "window"),
    [
        *((add, None) for add in (all_at_once, in_a_loop, an_agents_loop, chunks, rewinding_far)),
        *((add, window) for add in (all_at_once, in_a_loop) for window in (512, 4096, 16384)),
    ],
)
def test_ten_times_the_input_costs_about_ten_times(toy, encoded, add, window):
    engine, costs = toy(max_num_tokens=window), []
    for count in (101, 1001):
        encoded.clear()
        session = engine.create_session(on_overflow="drop_oldest" if window else "error")
        add(session, count)
        assert session.token_ids
        costs.append(sum(encoded))
    assert costs[1] < 20 * costs[0]


@pytest.mark.parametrize("on_overflow", ["error", "drop_oldest"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_setting_input_aside_changes_no_result(toy, monkeypatch, on_overflow, is_chat):
    def story():
        rng, events = random.Random(0), []
        session = toy(max_num_tokens=2000).create_session(on_overflow=on_overflow, chat_template=ALTERNATING)
        turn = 0
        for _ in range(300):
            text, chance = rng.choice(["Hel", "lo", " wor", "ld, the ferry" * 3, "b" * 60]), rng.random()
            try:
                if chance < 0.02:
                    events.append(session.token_ids)
                elif chance < 0.04:
                    session.add_message("user", "b" * 2000) if is_chat else session.add_query_chunk("\ud800")
                elif chance < 0.06 and turn:  # Out of turn, or of the other kind.
                    session.add_message(("assistant", "user")[turn % 2], text)
                elif is_chat:
                    session.add_message(("user", "assistant")[turn % 2], text)
                    turn += 1
                else:
                    session.add_tokens([70, 71]) if chance < 0.2 else session.add_query_chunk(text)
                    turn += 1
            except infermux.InfermuxError as error:
                events.append(str(error))
        return events, session.token_ids, session.messages

    lazy = story()
    monkeypatch.setattr(log.Log, "_deferring", lambda *_: None)
    assert lazy == story()


def test_a_chat_that_is_refused_only_as_a_whole_can_be_rewound(toy):
    template = "{{ raise_exception('Too many') if messages|length > 40 }}" + TEMPLATE
    session = toy().create_session(chat_template=template)
    one_by_one(session, chat(45))
    with pytest.raises(infermux.InputError, match="Too many"):
        session.predict()
    session.rewind(messages=39)
    assert session.messages == chat(39)
    assert session.predict(max_new_tokens=2).token_ids


def tool(name, description):
    return {"type": "function", "function": {"name": name, "description": description}}


MEGABYTE = "the quick brown fox " * 50_000
TOO_MUCH = {
    "text": lambda session: session.add_query_chunk(MEGABYTE),
    "one message": lambda session: session.add_message("user", MEGABYTE),
    "ten messages": lambda session: session.add_messages([Message(role="user", content=MEGABYTE)] * 10),
    "many messages": lambda session: session.add_messages(chat(20_000)),
    "empty messages": lambda session: session.add_messages([Message(role="user", content="")] * 20_000),
    "reasoning": lambda session: session.add_messages(
        [Message(role="assistant", content="b", reasoning=MEGABYTE)] * 10
    ),
    "a call": lambda session: session.add_message(
        "assistant", "", tool_calls=[{"id": "1", "name": "b", "arguments": {"b": MEGABYTE}}]
    ),
    "a request's tool": lambda session: session.predict(tools=[tool("b", 5 * MEGABYTE)]),
    "many tools": lambda session: session.clone(tools=[tool(f"b{n}", "b" * 300) for n in range(1000)]),
    "variables": lambda session: session.clone(template_kwargs={"documents": [MEGABYTE]}),
}


@pytest.mark.parametrize("add", TOO_MUCH.values(), ids=TOO_MUCH)
def test_what_cannot_fit_is_not_tokenized_whole(toy, encoded, add):
    session = toy(max_num_tokens=4096).create_session(chat_template=FORMATS["hermes"][0])
    with pytest.raises(infermux.ContextOverflowError) as raised:
        add(session)
    assert raised.value.needed > raised.value.limit == 4096
    assert sum(encoded) < 100_000
    assert session.token_ids == []


def test_drop_oldest_does_not_tokenize_what_it_drops(toy, encoded):
    session = toy(max_num_tokens=4096).create_session(on_overflow="drop_oldest")
    system = Message(role="system", content="b")
    session.add_messages([system, *chat(4)])
    session.add_messages([*[Message(role="user", content=MEGABYTE)] * 10, *chat(3)])
    assert session.messages == [system, *chat(3)]
    assert sum(encoded) < 100_000
    with pytest.raises(infermux.ContextOverflowError):
        session.add_messages([*chat(2), Message(role="user", content=MEGABYTE)])


def test_an_agents_request_is_taken(toy):
    tools = [tool(f"tool{number}", "the ferry to the island " * 10) for number in range(100)]
    session = toy().create_session(chat_template=FORMATS["hermes"][0], tools=tools)
    session.add_messages([Message(role=m.role, content=m.content + " island" * 480) for m in chat(201)])
    assert len(session.token_ids) > 105_000
    assert session.predict(max_new_tokens=2).finish_reason == "length"
