"""Replies that a random model never gives, dictated to an application in this process."""

import json

import anthropic
import openai
import pytest
from servers import events_of, valid
from starlette.testclient import TestClient

import infermux
from infermux.loading.config import read_config
from infermux.server.app import create_app
from infermux.server.pool import Slot
from infermux.server.recipes import Recipe
from infermux.server.served import Served
from infermux.server.settings import ServerSettings
from infermux_conformance.probes import dictating, spying
from infermux_conformance.tool_formats import FORMATS, WEATHER

TEMPLATE, CALL = FORMATS["hermes"]
REQUEST = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def engine(checkpoint):
    settings = {"backend": "reference", "threads": 1, "prefix_cache_bytes": 0}
    with infermux.load(checkpoint, session={"chat_template": TEMPLATE}, **settings) as loaded:
        yield loaded


@pytest.fixture
def http(engine):
    recipe = Recipe(registry=None, config_for=None, config=read_config(None, {}))
    app = create_app(Served([Slot(name="tiny", recipe=recipe, model=engine)]), ServerSettings())
    with TestClient(app, base_url="http://localhost") as started:
        yield started


@pytest.fixture
def client(http):
    return openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=http, max_retries=0)


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_reasoning_then_text_then_calls(client, engine, parallel, count):
    script = f"<think>a</think>b\n{CALL}\n{CALL}"
    request = REQUEST | {"tools": [WEATHER], "parallel_tool_calls": parallel}
    with dictating(engine, script):
        whole = client.chat.completions.create(**request)
    with dictating(engine, script), client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("a", "b", "tool_calls")
        assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"city": "Oslo"}] * count
        assert len({call.id for call in message.tool_calls}) == count


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_the_same_as_a_response(http, client, engine, parallel, count):
    script = f"<think>a</think>b\n{CALL}\n{CALL}"
    request = {"model": "tiny", "input": "Hello", "parallel_tool_calls": parallel}
    request["tools"] = [{"type": "function", **WEATHER["function"]}]
    with dictating(engine, script):
        whole = valid(openai.types.responses.Response, http.post("/v1/responses", json=request).json())
    with dictating(engine, script), client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    with dictating(engine, script):
        events = events_of(http.post("/v1/responses", json=request | {"stream": True}))
    for response in (whole, streamed):
        thoughts, _, *calls = response.output
        assert (thoughts.content[0].text, response.output_text, response.status) == ("a", "b", "completed")
        assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}] * count
    events = [valid(openai.types.responses.ResponseStreamEvent, event) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.item for e in events if e.type == "response.output_item.done"] == events[-1].response.output
    pieces = [
        e.delta for e in events if e.type == "response.function_call_arguments.delta" and e.output_index == 2
    ]
    assert json.loads("".join(pieces)) == {"city": "Oslo"}


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_the_same_as_a_message(http, engine, parallel, count):
    script, function = f"<think>a</think>b\n{CALL}\n{CALL}", WEATHER["function"]
    request = REQUEST | {
        "max_tokens": 200,
        "tools": [{"name": function["name"], "input_schema": function["parameters"]}],
    }
    request["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": not parallel}
    client = anthropic.Anthropic(
        base_url="http://localhost", api_key="unused", http_client=http, max_retries=0
    )
    with dictating(engine, script):
        whole = valid(anthropic.types.Message, http.post("/v1/messages", json=request).json())
    with dictating(engine, script), client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    with dictating(engine, script):
        for event in events_of(http.post("/v1/messages", json=request | {"stream": True})):
            valid(anthropic.types.RawMessageStreamEvent, event)
    for message in (whole, streamed):
        thoughts, text, *calls = message.content
        assert (thoughts.thinking, text.text, message.stop_reason) == ("a", "b", "tool_use")
        assert thoughts.signature and [call.input for call in calls] == [{"city": "Oslo"}] * count


@pytest.mark.parametrize(
    ("script", "text", "reason", "stop"),
    [
        ("a END b", "a ", "stop_sequence", "END"),
        ("a! END", "a", "stop_sequence", "!"),
        ("a", "a", "end_turn", None),
    ],
)
def test_a_message_names_its_stop(http, engine, script, text, reason, stop):
    with dictating(engine, script):
        message = http.post("/v1/messages", json=REQUEST | {"stop_sequences": ["END", "!"]}).json()
    assert (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]) == (
        text,
        reason,
        stop,
    )


def test_an_end_token_counts_for_a_client_that_scores(client, engine):
    with dictating(engine, ""):
        reply = client.completions.create(model="tiny", prompt=[70, 71], echo=True, logprobs=1, max_tokens=1)
    assert (len(reply.choices[0].logprobs.tokens), reply.choices[0].finish_reason) == (3, "stop")


@pytest.mark.parametrize(
    ("path", "body", "last"),
    [("/v1/responses", {"input": "Hello"}, "response.failed"), ("/v1/messages", REQUEST, "error")],
)
def test_a_failure_ends_a_stream_in_its_protocols_way(http, engine, path, body, last):
    with spying(engine) as spy:
        factors = iter([1, float("nan")])
        spy.after = lambda results: [logits * next(factors) for logits in results]
        events = events_of(http.post(path, json=body | {"stream": True}))
    assert events[-1]["type"] == last and "NaN" in json.dumps(events[-1])
    for event in events if path == "/v1/responses" else ():
        valid(openai.types.responses.ResponseStreamEvent, event)


def test_arguments_stream_as_they_come(client, engine):
    with dictating(engine, CALL):
        chunks = list(client.chat.completions.create(stream=True, tools=[WEATHER], **REQUEST))
    first, *others = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert first.id and first.function.name == WEATHER["function"]["name"]
    assert len(others) > 1 and not any(call.id or call.function.name for call in others)
    assert json.loads("".join(call.function.arguments for call in (first, *others))) == {"city": "Oslo"}


def test_a_strict_tool_gets_arguments_that_fit(client, engine):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    with dictating(engine, CALL.replace("Oslo", "Rome")):
        (call,) = client.chat.completions.create(tools=[strict], **REQUEST).choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")


def test_a_runtime_that_fails(client, engine):
    with spying(engine) as spy:
        failures = iter([False, True, True])
        spy.after = lambda results: (
            [logits * float("nan") for logits in results] if next(failures) else results
        )
        stream = client.chat.completions.create(stream=True, **REQUEST)
        assert next(stream).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match="NaN"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            client.chat.completions.create(stream=True, **REQUEST)
    assert client.chat.completions.create(max_tokens=2, **REQUEST).usage.completion_tokens == 2


def test_a_route_without_a_model_names_its_flag(client):
    with pytest.raises(openai.NotFoundError, match="--painter"):
        client.images.generate(prompt="a ferry")
