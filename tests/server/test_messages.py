"""`/v1/messages` through Anthropic's client."""

import anthropic
import pytest
from servers import alone

import infermux

SCHEMA = {"type": "object", "properties": {"island": {"enum": ["Sky", "Møn"]}}, "required": ["island"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "book", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
USER = {"role": "user", "content": "Hello world"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def ask(**parameters):
        parameters = {"model": "tiny", "messages": [USER], "max_tokens": 8} | parameters
        if request.param == "whole":
            return server.anthropic.messages.create(**parameters)
        with server.anthropic.messages.stream(**parameters) as stream:
            return stream.get_final_message()

    return ask


def test_a_conversation_and_its_count(server, ask, engine):
    expected = alone(
        engine, ("system", "north"), ("user", "Hello world"), ("assistant", "ferry"), ("user", "a")
    )
    request = {
        "system": [{"type": "text", "text": "north", "cache_control": {"type": "ephemeral"}}],
        "messages": [USER, {"role": "assistant", "content": "ferry"}, {"role": "user", "content": "a"}],
    }
    reply, count = ask(**request), server.anthropic.messages.count_tokens(model="tiny", **request)
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (
        expected.text,
        "max_tokens",
        8,
    )
    assert reply.usage.input_tokens == count.input_tokens == expected.metrics.num_input_tokens


def test_a_tool_call_and_its_result(ask, engine):
    first = ask(tools=[TOOL], tool_choice={"type": "tool", "name": "book"}, max_tokens=200)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input["island"] in ("Sky", "Møn")) == (
        "tool_use",
        "book",
        True,
    )
    result = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "done"},
        {"type": "text", "text": "a"},
    ]
    earlier = [USER, {"role": "assistant", "content": first.content}]
    reply = ask(tools=[TOOL], messages=[*earlier, {"role": "user", "content": result}])
    made = infermux.ToolCall(id=call.id, name="book", arguments=call.input)
    turns = [
        ("assistant", "", {"tool_calls": [made]}),
        ("tool", "done", {"tool_call_id": call.id}),
        ("user", "a"),
    ]
    expected = alone(engine, ("user", "Hello world"), *turns, tools=[{"name": "book", "parameters": SCHEMA}])
    assert (reply.content[0].text, reply.usage.input_tokens) == (
        expected.text,
        expected.metrics.num_input_tokens,
    )


def test_the_clients_tool_runner_goes_on_without_a_thread(server, engine):
    messages = [{"role": "user", "content": "Hello world"}]
    runner = server.anthropic.beta.messages.tool_runner(
        model="tiny", max_tokens=8, messages=messages, tools=[]
    )
    assert runner.until_done().content[0].text == alone(engine).text


def test_structured_output(ask):
    reply = ask(output_config={"format": {"type": "json_schema", "schema": {"const": "Sky"}}}, max_tokens=50)
    assert (reply.content[0].text.strip(), reply.stop_reason) == ('"Sky"', "end_turn")


@pytest.mark.parametrize(
    ("parameter", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        ({"messages": [{"role": "user", "content": "z " * 600}]}, "invalid_request_error", "context length"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "tools[0]"),
        ({"tool_choice": {"type": "tool"}}, "invalid_request_error", "tool_choice"),
    ],
)
def test_errors_have_anthropics_shape(ask, parameter, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(**parameter)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == kind and words in error.message


def test_thinking_on_a_budget_and_its_count(server, ask, engine):
    expected = alone(engine, thinking=True, max_thinking_tokens=3, max_new_tokens=20)
    request = {"messages": [USER], "thinking": {"type": "enabled", "budget_tokens": 3}}
    thoughts, text = (reply := ask(max_tokens=20, **request)).content
    assert (thoughts.thinking, text.text) == (expected.reasoning, expected.text)
    count = server.anthropic.messages.count_tokens(model="tiny", **request).input_tokens
    assert count == reply.usage.input_tokens > alone(engine).metrics.num_input_tokens


def test_the_assistants_last_message_is_continued(ask, engine):
    expected = alone(engine, ("user", "Hello world"), ("assistant", "ferry"), continue_final_message=True)
    reply = ask(messages=[USER, {"role": "assistant", "content": "ferry"}])
    assert (reply.content[0].text, reply.usage.input_tokens) == (
        expected.text,
        expected.metrics.num_input_tokens,
    )
