"""`/v1/responses` through the official client."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from servers import alone, events_of, valid

import infermux
from infermux.server.routes.responses_store import Store, Stored


class Trip(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    island: Literal["Sky", "Møn"]


FUNCTION = {"name": "book", "parameters": Trip.model_json_schema()}
TOOL = {"type": "function", **FUNCTION}
USER = {"role": "user", "content": "Hello world"}


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def respond(**parameters):
        parameters = {"model": "tiny", "input": "Hello world", "max_output_tokens": 8} | parameters
        if request.param == "whole":
            return server.client.responses.create(**parameters)
        *events, last = server.client.responses.create(stream=True, **parameters)
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert ("".join(pieces), last.type) == (last.response.output_text, f"response.{last.response.status}")
        return last.response

    return respond


def test_instructions_and_items(respond, engine):
    expected = alone(engine, ("system", "north"), ("user", "Hello"), ("assistant", "ferry"), ("user", "a"))
    items = [
        {"role": "user", "content": "Hello"},
        {
            "type": "message",
            "id": "a",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "ferry"}],
        },
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    ]
    reply = respond(instructions="north", input=items)
    assert (reply.output_text, reply.usage.input_tokens) == (expected.text, expected.metrics.num_input_tokens)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_three_ways_to_answer_a_call(respond, engine):
    first = respond(tools=[TOOL], tool_choice={"type": "function", "name": "book"}, max_output_tokens=200)
    (call,) = first.output
    Trip.model_validate_json(call.arguments)
    made = infermux.ToolCall(id=call.call_id, name="book", arguments=json.loads(call.arguments))
    turns = [("assistant", "", {"tool_calls": [made]}), ("tool", "done", {"tool_call_id": call.call_id})]
    expected = alone(engine, ("user", "Hello world"), *turns, tools=[FUNCTION])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    for way in (
        {"input": [USER, call, result]},
        {"input": [result], "previous_response_id": first.id},
        {"input": [USER, {"type": "item_reference", "id": call.id}, result]},
    ):
        reply = respond(tools=[TOOL], **way)
        assert (reply.output_text, reply.usage.input_tokens) == (
            expected.text,
            expected.metrics.num_input_tokens,
        )


def test_a_chain_keeps_its_turns_but_not_its_instructions(respond, engine):
    first = respond(instructions="north")
    second = respond(input="a", previous_response_id=first.id)
    third = respond(input="b", previous_response_id=second.id)
    turns = [("user", "Hello world"), ("assistant", first.output_text), ("user", "a")]
    turns += [("assistant", second.output_text), ("user", "b")]
    assert third.usage.input_tokens == alone(engine, *turns).metrics.num_input_tokens


def test_what_is_stored(server, respond):
    kept, unkept = respond(), respond(store=False)
    assert server.client.responses.retrieve(kept.id) == kept
    server.client.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError) as caught:
            respond(previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


def test_the_store_forgets_the_least_recently_used():
    async def kept():
        store = Store(max_bytes=25)
        for id, size in {"a": 10, "b": 10, "huge": 26, "c": 10}.items():
            await store.add(id, Stored(body=b"", input=[], output={f"{id}0": id}), size)
            await store.get("a")
        return [id for id in ("a", "b", "huge", "c") if await store.get(id)], await store.items(["a0", "b0"])

    assert asyncio.run(kept()) == (["a", "c"], {"a0": "a"})


def test_structured_output(server):
    reply = server.client.responses.parse(model="tiny", input="Hello world", text_format=Trip)
    assert isinstance(reply.output_parsed, Trip) and reply.status == "completed"


def test_truncation(respond):
    items = [USER, {"role": "assistant", "content": "a"}] * 100 + [USER]
    with pytest.raises(openai.BadRequestError, match="context length"):
        respond(input=items)
    assert respond(input=items, truncation="auto").usage.output_tokens == 8


@pytest.mark.parametrize(
    "parameters",
    [
        {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "metadata": {"a": "b"}},
        {"text": {"format": {"type": "json_schema", "name": "trip", "schema": FUNCTION["parameters"]}}},
        {
            "tools": [{"type": "function", "name": "a"}, {"type": "web_search"}],
            "reasoning": {"summary": "auto"},
        },
        {
            "include": ["reasoning.encrypted_content"],
            "store": False,
            "prompt_cache_key": "a",
            "client_metadata": {},
        },
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_replies_and_events_fit_the_clients_types(server, parameters):
    request = {"input": "Hello world", "max_output_tokens": 8} | parameters
    whole = valid(openai.types.responses.Response, server.http.post("/v1/responses", json=request).json())
    events = events_of(server.http.post("/v1/responses", json=request | {"stream": True}))
    last = [valid(openai.types.responses.ResponseStreamEvent, event) for event in events][-1].response
    for response in (whole, last):
        assert len(response.output[0].content[0].logprobs) == 8 * ("top_logprobs" in parameters)


@pytest.mark.parametrize(
    "parameter",
    [
        {"background": True},
        {"conversation": "a"},
        {"tools": [{"type": "code_interpreter"}]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]},
    ],
    ids=lambda parameter: next(iter(parameter)),
)
def test_a_parameter_is_refused_by_name(respond, parameter):
    with pytest.raises(openai.BadRequestError, match=next(iter(parameter))):
        respond(**parameter)
