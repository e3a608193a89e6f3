"""Formats that are learnt from a template, stated by a tokenizer, or brought by a plugin."""

import json

import pytest
from dialects import (
    ARGUMENTS,
    CALLS,
    CHANNELS,
    DIALECTS,
    HERMES,
    JSON,
    NOTE,
    TOOLS,
    each,
    hermes_call,
    pairs,
    template,
)
from puppet import calls_of, chat, dictate, load_puppet, prompt_of, say, say_streamed

import infermux
from infermux.loading.registry import Registry, State
from infermux.plugin import CallFormat, CustomArguments, ReplyFormat, hookimpl

STRICT = [tool | {"strict": True} for tool in TOOLS]


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize(
    "request_", [{}, {"tool_choice": "required"}, {"tools": STRICT}], ids=["free", "forced", "strict"]
)
def test_a_call_as_the_template_spells_it(any_engine, name, request_):
    dialect = DIALECTS[name]
    session = chat(any_engine, chat_template=dialect.template, tools=TOOLS)
    alone = say(chat(any_engine, chat_template=dialect.template, tools=TOOLS), dialect.one, **request_)
    several = say_streamed(session, dialect.several, **request_)
    assert (calls_of(alone), alone.text, calls_of(several), several.text) == (CALLS[:1], "", CALLS, "")
    assert session.messages[-1].tool_calls == several.tool_calls
    for call in several.tool_calls:
        session.add_message("tool", f"Done {call.name}", tool_call_id=call.id)
    assert "Done note" in prompt_of(session)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_forced_call_fits_whatever_the_model_says(engine, name):
    properties = {"city": {"enum": ["Oslo", "7"]}, "days": {"type": "integer", "minimum": 2, "maximum": 4}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    session = chat(engine, chat_template=DIALECTS[name].template, temperature=1, seed=3)
    (call,) = say(session, "No.", tools=[{"name": "f", "parameters": schema}], tool_choice="f").tool_calls
    assert call.arguments in [{"city": city, "days": days} for city in ("Oslo", "7") for days in (2, 3, 4)]


@pytest.mark.parametrize("name", DIALECTS)
def test_an_answer_is_no_call(engine, name):
    said = 'Use note(text="a") or {"name": "b"} <if> [you] like.'
    for tools in (TOOLS, STRICT):
        response = say_streamed(chat(engine, chat_template=DIALECTS[name].template, tools=tools), said)
        assert (response.text, response.tool_calls) == (said, [])


@pytest.mark.parametrize("name", DIALECTS)
def test_arguments_stream_as_they_come(engine, name):
    session = chat(engine, chat_template=DIALECTS[name].template, tools=TOOLS)
    dictate(engine, DIALECTS[name].one)
    *early, last = session.stream()
    pieces = [delta.arguments for chunk in early for delta in chunk.call_deltas]
    assert "if a < b" in "".join(pieces)
    assert max(map(len, pieces)) < 20
    assert not any(chunk.tool_calls for chunk in early)
    assert calls_of(last) == CALLS[:1]


@pytest.mark.parametrize("choice", ["auto", "note"])
def test_channels(any_engine, choice):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{JSON}<|call|>"
    session = chat(any_engine, chat_template=CHANNELS, tools=TOOLS)
    response = say_streamed(session, thought + call, tool_choice=choice)
    assert (response.reasoning, response.text, calls_of(response)) == ("Hm.", "", CALLS[:1])
    session.add_message("tool", "Done", tool_call_id=response.tool_calls[0].id)
    response = say_streamed(session, f"{thought}<|channel|>final<|message|>Noted.<|return|>")
    assert (response.reasoning, response.text) == ("Hm.", "Noted.")


def test_a_format_that_does_not_read_back_is_refused(engine):
    lossy = template(each("<tool_call>{{ f.name }} " + pairs("{{ v }} ") + "</tool_call>"))
    failing = template("{% set m.seen = true %}<tool_call>")
    loses_results = template().replace("m.content", "m.content if loop.first")
    for source in (lossy, failing, loses_results):
        with pytest.raises(infermux.UnsupportedFeatureError, match="infermux_reply_formats"):
            engine.create_session(chat_template=source, tools=TOOLS)


def test_tools_on_a_template_without_system_turns_or_tools(engine):
    alternating = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}"
        "{% endif %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant: "
    )
    session = chat(engine, chat_template=alternating, tools=TOOLS)
    assert json.dumps(NOTE) in prompt_of(session)
    response = say(session, DIALECTS["object in tags"].several.strip())
    assert calls_of(response) == CALLS
    for call in response.tool_calls:
        session.add_message("tool", f"Done {call.name}", tool_call_id=call.id)
    assert prompt_of(session).index("Done note") < prompt_of(session).index("Done clock")
    assert say(session, "Noted.").text == "Noted."


_STATED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_response_template(tmp_path, choice):
    with load_puppet(tmp_path, chat_template=template(), response_template=_STATED) as engine:
        said = f"<plan>Hm.</plan><run note>{JSON}</run><run clock>{{}}</run>"
        response = say_streamed(chat(engine, tools=TOOLS), said, tool_choice=choice)
    assert (response.reasoning, response.text, calls_of(response)) == ("Hm.", "", CALLS)


def _calls_as(content, **options):
    calls = _STATED["fields"]["tool_calls"] | {"content": content, "content_args": options}
    return {"fields": {"tool_calls": calls}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version"),
        (_calls_as("json", string_delims=[[["'"], ["'"]]]), "string_delims"),
        (_calls_as("kv-lines", line_sep={}), "line_sep"),
        (_calls_as("kv-lines", kv_sep=""), "kv_sep"),
    ],
)
def test_a_response_template_that_cannot_be_followed_is_named(tmp_path, change, cause):
    with pytest.warns(UserWarning, match=f"response_template.*{cause}"):
        engine = load_puppet(tmp_path, chat_template=HERMES, response_template=_STATED | change)
    with engine:
        assert calls_of(say(chat(engine, tools=TOOLS), hermes_call(JSON))) == [("note", ARGUMENTS)]


def test_a_plugin_adds_a_format(tmp_path, monkeypatch):
    lines = CustomArguments(
        read=lambda text: dict(line.split(" is ") for line in text.splitlines()),
        write=lambda arguments: "".join(f"{key} is {value}\n" for key, value in arguments.items()),
    )
    call = CallFormat(call="RUN $name\n$argumentsEND", arguments=lines, separator="\n")

    class Plugin:
        @hookimpl
        def infermux_reply_formats(self):
            return [ReplyFormat(name="lines", signs=("RUN",), thoughts=("((", "))"), calls=(call,))]

    registry = Registry.installed(lines=Plugin)
    monkeypatch.setattr(Registry, "installed", lambda: registry)
    source = template(each("RUN {{ f.name }}\n" + pairs("{{ k }} is {{ v }}\n") + "END", "\n"))
    with load_puppet(tmp_path, chat_template=source) as engine:
        response = say_streamed(chat(engine, tools=TOOLS), "((Hm.))RUN note\ndays is 3\nzip is 7\nEND")
        assert (response.reasoning, calls_of(response)) == ("Hm.", [("note", {"days": 3, "zip": "7"})])
        assert say(chat(engine, tools=TOOLS), "RUN note\nnonsense\nEND").tool_calls == []
        with pytest.raises(infermux.UnsupportedFeatureError, match="no grammar"):
            chat(engine, tools=TOOLS).predict(tool_choice="required")


def test_a_plugin_with_a_wrong_format_is_broken():
    class Plugin:
        @hookimpl
        def infermux_reply_formats(self):
            return [ReplyFormat(name="wrong", calls=(CallFormat(call="$name"),))]

    status = Registry({"wrong": Plugin}).status("wrong")
    assert (status.state, "$arguments" in status.reason) == (State.BROKEN, True)
