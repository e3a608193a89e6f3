"""Wrong requests get OpenAI's errors, which name the parameter."""

import functools
import json
import select
import socket

import openai
import pytest


def refusal(call, *arguments, kind=openai.BadRequestError, **parameters):
    with pytest.raises(kind) as caught:
        call(*arguments, **parameters)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    return caught.value


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.parametrize(
    "parameter",
    [
        {"audio": {"voice": "alloy", "format": "wav"}},
        {"functions": [{"name": "f"}]},
        {"web_search_options": {}},
        {"reasoning_effort": "huge"},
        {"modalities": ["audio"]},
        {"temprature": 1},
        {"lora_path": "adapter"},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"bos_token": "<|im_end|>"}},
        {"temperature": 7},
        {"temperature": "hot"},
        {"max_tokens": 0},
        {"n": 17},
        {"stop": [1]},
        {"top_logprobs": 2},
        {"tool_choice": "sometimes"},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"logit_bias": {"999999": 1}},
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"add_generation_prompt": False},
        {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]}]},
    ],
    ids=lambda parameter: str(parameter)[:60],
)
def test_a_chat_parameter_is_refused_by_name(server, parameter):
    assert next(iter(parameter)) in refusal(server.chat, extra_body=parameter).body["message"]


@pytest.mark.parametrize(
    "parameter", [{"suffix": "a"}, {"best_of": 2}, {"prompt": ["a", 1]}, {"prompt": ["a"] * 257}]
)
def test_a_completion_parameter_is_refused_by_name(server, parameter):
    assert refusal(server.complete, **parameter).param == next(iter(parameter))


def test_parameters_that_change_nothing_are_accepted(server):
    harmless = {"user": "a", "store": False, "metadata": {"a": "b"}, "audio": None, "stop": None, "tools": []}
    assert server.chat(**harmless).choices == server.chat().choices
    assert server.complete(echo=False, best_of=1, suffix=None).choices == server.complete().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_schema_fails_before_any_token(server, stream):
    refusal(server.chat, response_format=schema_format({"type": "string", "pattern": "("}), stream=stream)
    panics = {"type": "integer", "maximum": "é" * 300}  # In llguidance, which cuts its message mid-character.
    refusal(server.chat, response_format=schema_format(panics), stream=stream)


def test_schema_depth_is_limited(server):
    def nested(depth):
        return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), {})

    assert server.chat(response_format=schema_format(nested(64))).choices[0].message.content.startswith("[")
    assert "64" in refusal(server.chat, response_format=schema_format(nested(65))).message
    tool = {"type": "function", "function": {"name": "f", "parameters": nested(65)}}
    assert refusal(server.chat, tools=[tool]).param == "tools[0].function.parameters"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_window(server, stream):
    assert refusal(server.chat, "z " * 600, stream=stream).code == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_malformed_json(server, body):
    reply = server.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_as_editors_save_it_needs_no_content_type(server, encoding):
    body = json.dumps({"prompt": "[unicode]"}, indent=1).replace("\n", "\r\n").encode(encoding)
    assert server.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "很🙂"


def test_unknown_routes_and_methods(server):
    for path, status in (("/v1/chat", 404), ("/v1/completions", 405), ("/docs", 404)):
        reply = server.http.get(path)
        assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")
        message = reply.json()["error"]["message"]
        assert f"GET {path}." in message and "POST /v1/chat/completions" in message
    assert server.http.head("/health").status_code == 200


def test_no_request_loads_a_model(server, checkpoint):
    for name in (str(checkpoint), "./voice"):
        assert refusal(server.chat, model=name, kind=openai.NotFoundError).code == "model_not_found"


def test_no_request_reads_a_file_or_fetches_a_url(server, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", file.as_uri(), str(file)):
            image = [{"type": "image_url", "image_url": {"url": url}}]
            assert "data URL" in refusal(server.chat, image).message
            item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
            assert "data URL" in refusal(server.client.responses.create, input=[item]).message
            block = {"type": "image", "source": {"type": "url", "url": url}}
            reply = server.http.post(
                "/v1/messages", json={"messages": [{"role": "user", "content": [block]}]}
            )
            assert reply.status_code == 400
            refusal(server.chat, response_format=schema_format({"$ref": url}))
        refusal(server.chat, response_format=schema_format(str(file)))
        refusal(server.chat, extra_body={"grammar": str(file)})
        assert select.select([listener], [], [], 0)[0] == []
