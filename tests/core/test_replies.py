"""Reasoning and tool calls, where the markers are text, added tokens or control tokens."""

import json

import pytest
from tokenizers import Tokenizer

import infermux
from infermux.cli.run import print_reply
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


def test_the_command_line_prints_thoughts_apart(engine, capsys):
    with dictating(engine, f"<think>\nhm\n</think>\n\nOn it.\n{OSLO}"):
        print_reply(chat(engine), {})
    printed = capsys.readouterr()
    answer, call = printed.out.splitlines()
    assert (printed.err, answer, json.loads(call)["arguments"]) == ("hm\n", "On it.", {"city": "Oslo"})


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
        ({"tools": [CLOCK | {"parameters": {"required": 1}}], "tool_choice": "clock"}, "tool 'clock'"),
        ({"tools": [CLOCK | {"parameters": {"type": "string"}}]}, "of type 'object'"),
        ({"json_schema": {"type": "integer", "maximum": "é" * 300}}, "json_schema"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a" * (2**20 + 1)}, "limit"),
    ]
    for request, cause in wrong:
        with pytest.raises(infermux.ConfigError, match=cause):
            session.predict(**request)


def prompt_of(session):
    return session.engine.tokenizer.decode(session.token_ids, skip_special_tokens=False)


def test_text_between_calls(engine):
    response = say(chat(engine), f"{OSLO}\nAnd again:\n{OSLO} Done.")
    assert (response.text, len(response.tool_calls)) == ("And again:\nDone.", 2)


@pytest.mark.parametrize("value", ["NaN", r'"\ud83d"'])
def test_arguments_that_are_not_json_stay_text(engine, value):
    said = OSLO.replace('"Oslo"', value)
    assert say(chat(engine), said).text == said


def test_a_template_that_expects_calls_in_the_text(engine):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    session = chat(
        engine, "Call {{ tools | map(attribute='function.name') | join }} in <tool_call>.\n" + turns
    )
    (call,) = say(session, OSLO).tool_calls
    session.add_message("tool", "Rain", tool_call_id=call.id)
    assert f"assistant: {OSLO}\ntool: Rain" in prompt_of(session)


def test_several_calls_where_the_template_takes_one(engine):
    template, call = FORMATS["llama"]
    check = "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    session = chat(engine, check + template)
    for made in say(session, f"{call}; {call}").tool_calls:
        session.add_message("tool", "Rain", tool_call_id=made.id)
    assert prompt_of(session).count(call) == prompt_of(session).count("Rain") == 2


def test_a_template_that_needs_every_key_of_a_tool(engine):
    reads = (
        "{% for t in tools %}{{ '-' + t.function.description }}{{ t.function.parameters.type }}{% endfor %}"
    )
    assert prompt_of(chat(engine, reads + HERMES, [CLOCK])).startswith("-object")


def test_a_forced_call_keeps_the_templates_space(engine):
    template, call = (text.replace("[TOOL_CALLS][", "[TOOL_CALLS] [") for text in FORMATS["mistral"])
    session = chat(engine, template)
    assert say(session, call, tool_choice="weather").tool_calls
    assert call in prompt_of(session)


@pytest.mark.parametrize("text", [" Hello world", "Hello", "  é"])
def test_a_constraint_counts_sentencepieces_first_space(sentencepiece_checkpoint, text):
    with infermux.load(sentencepiece_checkpoint, backend="reference") as engine:
        session = engine.create_session()
        session.add_message("user", "Hello")
        assert session.predict(regex=text).text == session.messages[-1].content == text


def test_a_given_call_without_arguments(engine):
    session = chat(engine)
    session.add_message("assistant", None, tool_calls=[{"id": "1", "name": "clock", "arguments": ""}])
    assert session.messages[-1].tool_calls[0].arguments == {}


def test_a_draft_model_with_less_padding(checkpoint, tmp_path):
    padded = write_checkpoint(tmp_path, vocab_size=400)
    with infermux.load(
        padded, backend="reference", draft_model=str(checkpoint), num_draft_tokens=2
    ) as engine:
        session = engine.create_session(temperature=0, logit_bias={399: 1000})
        session.add_tokens([399])
        assert session.predict(max_new_tokens=4).token_ids == [399] * 4
