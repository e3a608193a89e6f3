"""A call is never lost or changed, and a constraint never changes what it means."""

import enum
import json
import pathlib

import pydantic
import pytest
from dialects import DIALECTS, HERMES, TOOLS, each, hermes_call, pairs, template
from puppet import calls_of, chat, prompt_of, say, say_streamed

import infermux

TEA = hermes_call('{"text": "tea"}')
_UNESCAPED = """{{ k }}={{ "'" ~ v ~ "'" if v is string else v | tojson }}"""


def test_ids_are_unique_and_leave_the_tokens_to_the_seed(engine):
    shows_ids = template(
        each("<tool_call>{{ f.name }}<|sep|>{{ f.arguments | tojson }}</tool_call>"), "{{ m.tool_call_id }}"
    )
    ids, prompts = [], set()
    for _ in range(2):
        session = chat(engine, chat_template=shows_ids, tools=TOOLS)
        for _ in range(3):
            (call,) = say(session, "<tool_call>clock<|sep|>{}</tool_call>").tool_calls
            session.add_message("tool", "Noon", tool_call_id=call.id)
            ids.append(call.id)
        prompts.add(prompt_of(session))
    candidates = say(session, "", tool_choice="clock", num_responses=3).candidates
    ids += [candidate.tool_calls[0].id for candidate in candidates]
    assert (len(set(ids)), len(prompts)) == (9, 1)


def test_ids_are_unique_in_a_trimmed_chat(engine):
    session, ids = chat(engine, chat_template=HERMES, tools=TOOLS), set()
    for _ in range(3):
        ids |= {call.id for call in say(session, TEA).tool_calls}
        session.rewind(messages=1)
    assert len(ids) == 3


@pytest.mark.parametrize(
    ("said", "arguments"),
    [
        (hermes_call('{"text": "tea\nmilk"}'), {"text": "tea\nmilk"}),
        (hermes_call("null"), {}),
        (hermes_call(json.dumps('{"text": "tea"}')), {"text": "tea"}),
        (hermes_call("{'text': 'tea', 'exact': True,}"), {"text": "tea", "exact": True}),
        (hermes_call('{"days": "3", "text": "</tool_call>"}'), {"days": 3, "text": "</tool_call>"}),
        (hermes_call("{}", "other") + "\n" + TEA, {"text": "tea"}),
        ("<tool_call>{oops</tool_call>" + TEA, {"text": "tea"}),
        ("<think>\nI will note it.\n" + TEA, {"text": "tea"}),
        (TEA.removesuffix("</tool_call>"), {"text": "tea"}),
        ('<tool_call>{"arguments": {"text": "tea"}, "name": "note"}</tool_call>', {"text": "tea"}),
    ],
)
def test_a_call_that_was_meant(any_engine, said, arguments):
    response = say_streamed(chat(any_engine, chat_template=HERMES, tools=TOOLS), said)
    assert (calls_of(response), response.finish_reason) == ([("note", arguments)], "tool_calls")


def test_a_forced_call_keeps_its_escapes(engine):
    said = hermes_call(json.dumps({"text": "é🙂"}))
    response = say(chat(engine, chat_template=HERMES, tools=TOOLS), said, tool_choice="note")
    assert calls_of(response) == [("note", {"text": "é🙂"})]


def test_a_call_that_was_only_thought_of(engine):
    response = say_streamed(chat(engine, chat_template=HERMES, tools=TOOLS), f"<think>{TEA}? No.</think>Hi")
    assert (response.reasoning, response.text, response.tool_calls) == (f"{TEA}? No.", "Hi", [])


def test_a_call_that_length_cut_is_text_and_then_goes_on(engine):
    session = chat(engine, chat_template=HERMES, tools=TOOLS)
    assert say(session, TEA, max_new_tokens=30).text == TEA[:30]
    assert calls_of(say_streamed(session, TEA[30:])) == [("note", {"text": "tea"})]


Colour = enum.StrEnum("Colour", ["red", "green"])
_UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@pytest.mark.filterwarnings("ignore:uniqueItems")
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pathlib.Path, "/a/b"),
        (pydantic.UUID4, _UUID),
        (bytes, "abc"),
        (set[str], ["a", "b"]),
        (dict[Colour, int], {"green": 1}),
        (dict[str, float], {"a": 0.5}),
        (tuple[int, str], [1, "a"]),
        (int | None, None),
        (pydantic.SecretStr, "x"),
    ],
)
def test_schemas_that_pydantic_writes(engine, kind, value):
    schema, said = (
        pydantic.create_model("Reply", value=(kind, ...)).model_json_schema(),
        json.dumps({"value": value}),
    )
    assert say(chat(engine), said, json_schema=schema).text == said
    tool = {"name": "f", "parameters": schema, "strict": True}
    session = chat(engine, chat_template=DIALECTS["keys and values"].template, tools=[tool])
    spelt = value if isinstance(value, str) else json.dumps(value)
    said = f"<tool_call>f<key>value</key><value>{spelt}</value></tool_call>"
    assert calls_of(say(session, said)) == [("f", {"value": value})]


def test_a_record_of_zod(engine):
    schema = {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {"type": "number"},
    }
    assert say(chat(engine), '{"a": 1}', json_schema=schema).text == '{"a": 1}'


def test_what_cannot_be_enforced_is_named(engine):
    with pytest.warns(UserWarning, match="uniqueItems"):
        say(chat(engine), "[1]", json_schema={"type": "array", "items": {}, "uniqueItems": True})
    with pytest.raises(infermux.ConfigError, match="not"):
        chat(engine).predict(json_schema={"not": {"type": "string"}})


def test_a_strict_tool_leaves_the_others_loose(engine):
    loose = {"name": "loose", "parameters": {"properties": {"a": {"not": {}}}, "required": ["a"]}}
    session = chat(engine, chat_template=HERMES, tools=[TOOLS[0] | {"strict": True}, loose])
    assert calls_of(say(session, hermes_call('{"b": 1}', "loose"))) == [("loose", {"b": 1})]


@pytest.mark.parametrize("choice", ["auto", "note"])
def test_quotation_marks_in_text_that_has_no_escapes(engine, choice):
    source = template(
        "<|calls|>" + each("{{ f.name }}(" + pairs(_UNESCAPED, ", ") + ")", ", ") + "<|/calls|>"
    )
    said = "<|calls|>note(text='it's 'a'', zip='')<|/calls|>"
    response = say(chat(engine, chat_template=source, tools=TOOLS), said, tool_choice=choice)
    assert calls_of(response) == [("note", {"text": "it's 'a'", "zip": ""})]


def test_a_model_that_talks_on_makes_no_second_call(engine):
    response = say(chat(engine, chat_template=HERMES, tools=TOOLS), f"{TEA}\nDone.", tool_choice="required")
    assert (calls_of(response), response.text) == ([("note", {"text": "tea"})], "")


def test_a_tag_that_closes_every_answer(engine):
    session = chat(engine, chat_template=HERMES.replace("<|im_end|>", "</say><|im_end|>"), tools=TOOLS)
    response = say_streamed(session, f"On it.{TEA}</say>")
    assert (len(response.tool_calls), response.text) == (1, "On it.")
    session.rewind(messages=1)
    assert len(say(session, f"{TEA}</say>", tool_choice="required").tool_calls) == 1
