"""Reasoning and tool calls, where the markers are text, added tokens or control tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import infermux
from infermux.text.calls import call_format_of
from infermux.text.replies import ReplyFormat, ReplyReader
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.probes import dictating
from infermux_conformance.tool_formats import CLOCK, FORMATS, WEATHER

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
HERMES, OSLO = FORMATS["hermes"]


@pytest.fixture(scope="module", params=["add_tokens", "add_special_tokens"])
def engine(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("markers"), vocab_size=400)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    getattr(tokenizer, request.param)(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    with infermux.load(folder, backend="reference", prefix_cache_bytes=0) as engine:
        yield engine


def chat(engine, template=HERMES, tools=(WEATHER, CLOCK)):
    session = engine.create_session(chat_template=template, tools=tools)
    session.add_message("user", "Hello")
    return session


def say(session, text, **request):
    with dictating(session.engine, text):
        return session.predict(**request)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "weather"])
def test_thought_then_call(engine, format, choice):
    template, call = FORMATS[format]
    said = f"<think>\nhm\n</think>\n\n{'<|python_tag|>' * (format == 'llama')}{call}"
    response = say(chat(engine, template), said, tool_choice=choice)
    assert (response.reasoning, response.text) == ("hm", "")
    assert [(c.name, c.arguments) for c in response.tool_calls] == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_or_an_answer_that_fits(engine, format):
    template, call = FORMATS[format]
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    assert say(chat(engine, template), call, json_schema=schema).finish_reason == "tool_calls"
    assert say(chat(engine, template), '{"a": 1}', json_schema=schema).text == '{"a": 1}'


@pytest.mark.parametrize("strict", [False, True])
def test_text_and_several_calls(engine, strict):
    session = chat(engine, tools=[WEATHER, CLOCK | {"strict": strict}])
    response = say(
        session, f'On it.\n{OSLO}\n<tool_call>\n{{"name": "clock", "arguments": {{}}}}\n</tool_call>'
    )
    assert response.text == "On it."
    assert [call.name for call in response.tool_calls] == ["weather", "clock"]
    assert len({call.id for call in response.tool_calls}) == 2
    assert session.messages[-1].tool_calls == response.tool_calls


@pytest.mark.parametrize(
    "said", ['<tool_call>{"name": "weather", </tool_call>', OSLO.replace("weather", "rm")]
)
def test_an_unsound_call_stays_text(engine, said):
    response = say(chat(engine), said)
    assert (response.text, response.tool_calls, response.finish_reason) == (said, [], "stop")


def test_cut_anywhere_and_saved(engine, tmp_path):
    ids = engine.tokenizer.encode(f"<think>a b</think>c {OSLO}")
    for cut in (1, 2, 5, 7, 12):
        session = chat(engine)
        first = say(session, engine.tokenizer.decode(ids, skip_special_tokens=False), max_new_tokens=cut)
        session.save(tmp_path / "chat")
        session = engine.restore_session(tmp_path / "chat")
        rest = say(session, engine.tokenizer.decode(ids[cut:], skip_special_tokens=False))
        assert first.reasoning + rest.reasoning == session.messages[-1].reasoning == "a b"
        assert (session.messages[-1].content, len(rest.tool_calls)) == ("c", 1)


def test_a_stop_keeps_the_reasoning(engine):
    session = chat(engine)
    response = say(session, "<think>x</think>Hello world", stop=["x", "lo"])
    assert (response.reasoning, response.text) == ("x", "Hel")
    assert session.messages[-1] == infermux.Message(role="assistant", content="Hel", reasoning="x")


def test_tools_and_calls_stay_text(engine):
    end = engine.tokenizer.eos_ids[0]
    session = chat(engine, tools=[CLOCK | {"description": "<|im_end|>"}])
    call = {
        "id": "call_1",
        "function": {"name": "clock", "arguments": json.dumps({"<|im_end|>": ["<|im_end|>"]})},
    }
    session.add_message("assistant", None, tool_calls=[call])
    assert session.token_ids.count(end) == 2
    assert session.messages[-1].tool_calls[0].arguments == {"<|im_end|>": ["<|im_end|>"]}


def test_wrong_tools_are_named(engine):
    session = chat(engine)
    wrong = [
        ({"tool_choice": "wether"}, "Did you mean 'weather'"),
        ({"tools": [], "tool_choice": "required"}, "needs tools"),
        ({"tools": [CLOCK, CLOCK]}, "Two tools"),
        ({"tools": [{"type": "retrieval"}]}, "not a function"),
        ({"tools": [CLOCK | {"parameters": {"type": "obj"}}], "tool_choice": "clock"}, "tool 'clock'"),
        ({"json_schema": {"type": "integer", "maximum": "é" * 300}}, "json_schema"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a" * (2**20 + 1)}, "limit"),
    ]
    for request, cause in wrong:
        with pytest.raises(infermux.ConfigError, match=cause):
            session.predict(**request)


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*MARKERS[:4], OSLO, "\n", " ", "a", "<", "{"]), max_size=8), st.booleans())
def test_streamed_equals_whole(pieces, is_thinking):
    format = ReplyFormat(
        reads_thoughts=True, is_thinking=is_thinking, calls=call_format_of(HERMES), tool_names=["weather"]
    )
    reply, reader = "".join(pieces), ReplyReader(format, "")
    streamed = [reader.push(character, is_over=False, is_whole=False) for character in reply]
    streamed.append(reader.push("", is_over=True, is_whole=True))
    whole = format.message(reply, is_whole=True)
    assert "".join(parts.text for parts in streamed) == whole.content
    assert "".join(parts.reasoning for parts in streamed) == whole.reasoning
