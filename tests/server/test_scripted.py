"""Replies that a random model never gives, dictated to an application in this process."""

import json

import openai
import pytest
from starlette.testclient import TestClient

import infermux
from infermux.server.app import create_app
from infermux.server.served import Named, Served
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
def client(engine):
    with TestClient(create_app(Served(engine=Named("tiny", engine)), ServerSettings())) as http:
        yield openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=http, max_retries=0)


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
