"""`/v1/chat/completions` through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from servers import alone, serving, valid

import infermux


class Trip(pydantic.BaseModel):
    island: Literal["Sky", "Møn"]
    by_ferry: bool


TOOL = {"type": "function", "function": {"name": "book", "parameters": Trip.model_json_schema()}}
TOOL["function"]["parameters"]["additionalProperties"] = False
USER = {"role": "user", "content": "Hello world"}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    """Gives a completion, which the client may have put together from a stream."""

    def streamed(**parameters):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.chat(stream=True, stream_options={"include_usage": True}, **parameters):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return server.chat if request.param == "whole" else streamed


def test_a_conversation(chat, engine):
    expected = alone(engine, ("system", "north"), ("user", "Hello"), ("assistant", "ferry"), ("user", "a\nb"))
    messages = [
        {"role": "developer", "content": "north"},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "ferry"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    ]
    reply = chat(messages=messages)
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", expected.text)
    assert (reply.model, reply.usage.prompt_tokens) == ("tiny", expected.metrics.num_input_tokens)
    again = chat(messages=messages).usage
    assert 0 < again.prompt_tokens_details.cached_tokens <= again.prompt_tokens == reply.usage.prompt_tokens


def test_a_token_limit_and_the_usage_chunk(server):
    limits = {"max_completion_tokens": 3, "max_tokens": openai.omit}
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **limits)
    assert 0 < sum(bool(chunk.choices[0].delta.content) for chunk in chunks) <= 3
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 3)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert all(chunk.choices for chunk in server.chat(stream=True))


def test_seeded_choices_with_log_probabilities(chat, engine):
    expected = alone(engine, num_responses=3, temperature=0.8, seed=1, logprobs=2).candidates
    reply = chat(n=3, temperature=0.8, seed=1, logprobs=True, top_logprobs=2)
    assert len({candidate.text for candidate in expected}) == 3
    assert reply.usage.completion_tokens == 24
    for choice, candidate in zip(reply.choices, expected, strict=True):
        tokens = choice.logprobs.content
        assert choice.message.content == candidate.text
        assert (
            bytes(byte for token in tokens for byte in token.bytes).decode(errors="replace") == candidate.text
        )
        assert [t.logprob for t in tokens] == pytest.approx([t.logprob for t in candidate.logprobs], abs=1e-4)
        assert {len(token.top_logprobs) for token in tokens} == {2}


def test_a_stop(chat, engine):
    text = alone(engine).text
    (choice,) = chat(stop=[text[-2:]]).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(text[-2:])[0], "stop")


def test_concurrent_replies_equal_their_runs_alone(server, engine):
    def ask(seed):
        return server.chat(temperature=0.8, seed=seed, max_tokens=24).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [alone(engine, temperature=0.8, seed=n, max_new_tokens=24).text for n in range(8)]


def test_response_formats(server):
    reply = server.client.chat.completions.parse(model="tiny", messages=[USER], response_format=Trip)
    assert isinstance(reply.choices[0].message.parsed, Trip)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    assert server.chat(extra_body={"regex": "yes|no"}).choices[0].message.content in ("yes", "no")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "book"}}])
def test_a_tool_call_and_its_result(chat, engine, tool_choice):
    choices = chat(tools=[TOOL], tool_choice=tool_choice, max_tokens=200, n=2).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "book")
        assert not choice.message.content and isinstance(call.function.arguments, str)
        Trip.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    reply = chat(tools=[TOOL], messages=[USER, choice.message, result])
    made = infermux.ToolCall(id=call.id, name="book", arguments=json.loads(call.function.arguments))
    turns = [("assistant", "", {"tool_calls": [made]}), ("tool", "done", {"tool_call_id": call.id})]
    expected = alone(engine, ("user", "Hello world"), *turns, tools=[TOOL])
    assert reply.choices[0].message.content == expected.text


def test_reasoning(chat, engine):
    switch = {"enable_thinking": True}
    expected = alone(engine, options={"template_kwargs": switch})
    message = chat(extra_body={"chat_template_kwargs": switch}).choices[0].message
    assert expected.reasoning
    assert (message.reasoning_content, message.content) == (expected.reasoning, "")


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"reasoning_effort": "none"}, {"thinking": False}),
        ({"reasoning_effort": "minimal"}, {"thinking": True, "max_thinking_tokens": 128}),
        ({"reasoning_effort": "high"}, {"thinking": True}),
        ({"reasoning_effort": "low", "max_thinking_tokens": 3}, {"thinking": True, "max_thinking_tokens": 3}),
    ],
    ids=str,
)
def test_reasoning_effort(server, engine, given, options):
    expected = alone(engine, max_new_tokens=150, ignore_eos=True, **options)
    reply = server.chat(max_tokens=150, extra_body=given | {"ignore_eos": True})
    message, thought = reply.choices[0].message, reply.usage.completion_tokens_details.reasoning_tokens
    assert (getattr(message, "reasoning_content", ""), message.content) == (expected.reasoning, expected.text)
    assert thought == expected.num_reasoning_tokens
    assert bool(thought) == options["thinking"]
    assert bool(message.content) == (given["reasoning_effort"] != "high")


def test_turns_that_a_template_refuses_are_merged(tmp_path, checkpoint):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    messages = [{"role": "system", "content": "north"}, USER, {"role": "user", "content": "ferry"}]
    with serving(tmp_path, checkpoint, "--chat-template", template) as strict:
        merged, one = strict.chat(messages=messages), strict.chat("north\n\nHello world\n\nferry")
    assert (merged.choices, merged.usage.prompt_tokens) == (one.choices, one.usage.prompt_tokens)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"stop": ""}, {}),
        ({"stop": ["", "e"]}, {"stop": "e"}),
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"keep_alive": "5m", "verbosity": "low", "cache_control": {"type": "ephemeral"}}, {}),
        ({"max_tokens": -1, "stop": "e"}, {"max_tokens": 400, "stop": "e"}),
        ({"messages": [USER | {"name": "planner", "cache_control": {}}]}, {}),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "text", "text": "Hello world", "cache_control": {}}],
                    }
                ]
            },
            {},
        ),
        (
            {"messages": [USER, {"role": "assistant", "content": None, "refusal": "No"}, USER]},
            {"messages": [USER, {"role": "assistant", "content": "No"}, USER]},
        ),
        (
            {
                "messages": [
                    USER,
                    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
                    USER,
                ]
            },
            {"messages": [USER, {"role": "assistant", "content": "No"}, USER]},
        ),
    ],
    ids=lambda given: str(given)[:50],
)
def test_what_real_clients_send(server, given, same):
    first, second = (server.chat(temperature=1, seed=0, extra_body=body) for body in (given, same))
    assert (first.choices, first.usage.prompt_tokens) == (second.choices, second.usage.prompt_tokens)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("", {}),
        ("null", {}),
        ({"a": 1}, {"a": 1}),
        ('{"a": ', {"arguments": '{"a": '}),
        ("[1]", {"arguments": "[1]"}),
    ],
    ids=str,
)
def test_an_earlier_call_with_odd_arguments(server, engine, written, shown):
    call = {"id": "a", "type": "function", "function": {"name": "book", "arguments": written}}
    result = {"role": "tool", "tool_call_id": "a", "content": "done"}
    reply = server.chat(messages=[USER, {"role": "assistant", "tool_calls": [call]}, result])
    made = infermux.ToolCall(id="a", name="book", arguments=shown)
    turns = [("assistant", "", {"tool_calls": [made]}), ("tool", "done", {"tool_call_id": "a"})]
    assert (
        reply.usage.prompt_tokens == alone(engine, ("user", "Hello world"), *turns).metrics.num_input_tokens
    )


def test_allowed_tools(server):
    other = {"type": "function", "function": {"name": "stay", "parameters": {"type": "object"}}}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "book"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.chat(tools=[other, TOOL], tool_choice=choice, max_tokens=200, n=4, temperature=1, seed=0)
    assert {call.function.name for choice in reply.choices for call in choice.message.tool_calls} == {"book"}
    with pytest.raises(openai.BadRequestError, match="book"):
        server.chat(tools=[other], tool_choice=choice)


def test_replies_fit_the_clients_types(server):
    request = {
        "messages": [USER],
        "max_tokens": 200,
        "logprobs": True,
        "tools": [TOOL],
        "tool_choice": "required",
    }
    valid(openai.types.chat.ChatCompletion, server.http.post("/v1/chat/completions", json=request).json())
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *lines, end = server.http.post("/v1/chat/completions", json=request).text.split("\n\n")[:-1]
    assert end == "data: [DONE]"
    for line in lines:
        valid(openai.types.chat.ChatCompletionChunk, json.loads(line.removeprefix("data: ")))
