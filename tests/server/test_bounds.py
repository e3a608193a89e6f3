"""No request can crash, freeze or swell the server, and what users really bring is taken."""

import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from PIL import Image
from servers import TEMPLATE, data_url, serving, wait_until

from infermux_conformance.checkpoint import write_checkpoint

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# Far above what any of these takes, and far below what each would take unbounded.
MOST_BYTES, MOST_CPU_SECONDS = 300 << 20, 5


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint):
    flags = ["--chat-template", TEMPLATE, "--max-held-bytes", str(100 << 20)]
    with serving(tmp_path_factory.mktemp("bounded"), checkpoint, *flags) as running:
        running.chat(extra_body={"regex": "a"})
        yield running


@contextmanager
def capped(server):
    """The server is killed as soon as it has taken too much memory or work."""
    process = psutil.Process(server.process.pid)
    memory, work, ended = process.memory_info().rss, sum(process.cpu_times()[:2]), []

    def is_over():
        grown, spent = process.memory_info().rss - memory, sum(process.cpu_times()[:2]) - work
        if grown > MOST_BYTES or spent > MOST_CPU_SECONDS:
            process.kill()
            raise AssertionError(f"The server took {grown >> 20} MiB and {spent:.1f} s.")
        return ended

    with ThreadPoolExecutor(1) as pool:
        watch = pool.submit(wait_until, is_over)
        try:
            yield
            assert server.chat().usage.completion_tokens == 8
        finally:
            ended.append(True)
            watch.result()


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def constrained(schema):
    return {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def words(characters):
    return "the quick brown fox " * (characters // 20)


def blank_image():
    Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}


def earlier_call(arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


TOO_MUCH = {
    "a million wrong items": lambda: said([0] * 1_000_000),
    "fewer wrong items": lambda: said([0] * 400_000),
    "millions of arrays": lambda: {"messages": HELLO, "metadata": [[]] * 7_000_000},
    "unknown keys": lambda: {"messages": HELLO} | {f"k{n}": 0 for n in range(200_000)},
    "wrong biases": lambda: {"messages": HELLO, "logit_bias": {str(n): "a" for n in range(200_000)}},
    "many parts": lambda: said([{"type": "text", "text": "a"}] * 90_000),
    "ten long messages": lambda: {"messages": said(words(1_000_000))["messages"] * 10},
    "many messages": lambda: {"messages": said(words(100))["messages"] * 9000},
    "one long message": lambda: said(words(1_000_000)),
    "wide characters": lambda: said(words(33_000_000) + "🙂"),
    "long thoughts": lambda: {"messages": [{"role": "assistant", "reasoning": words(1_000_000)}, *HELLO]},
    "a long description": lambda: {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "description": words(5_000_000)}}],
    },
    "a long schema": lambda: {
        "messages": HELLO,
        "tools": [
            {"type": "function", "function": {"name": "f", "parameters": {"title": words(30_000_000) + "🙂"}}}
        ],
    },
    "arrays inside a text": lambda: {
        "messages": [earlier_call('{"a":[' + "[]," * 9_000_000 + "0]}"), *HELLO]
    },
    "arrays inside many texts": lambda: {"messages": [earlier_call('{"a":[' + "[]," * 20_000 + "0]}")] * 500},
    "huge images": lambda: said([blank_image()] * 20),
}


@pytest.mark.parametrize("body", TOO_MUCH.values(), ids=TOO_MUCH)
def test_what_cannot_fit_is_refused_cheaply(server, body):
    content = json.dumps(body(), ensure_ascii=False).encode()
    with capped(server):
        reply = server.http.post(CHAT, content=content)
    assert reply.status_code == 400 and len(reply.text) < 1000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [words(1_000_000)] * 30}),
        ("/v1/completions", {"prompt": [70] * 400_000, "echo": True, "logprobs": 20}),
        ("/v1/completions", {"prompt": [[70] * 500] * 200, "echo": True, "logprobs": 20, "n": 16}),
        ("/v1/responses", {"input": "a", "instructions": words(10_000_000)}),
        ("/v1/responses", {"input": [0] * 400_000}),
        ("/v1/messages", {"messages": HELLO, "system": [{"type": "text", "text": words(1_000_000)}] * 10}),
        ("/v1/messages/count_tokens", said([0] * 400_000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_on_every_text_route(server, path, body):
    with capped(server):
        assert server.http.post(path, json=body).status_code == 400


def test_punctuation_inside_a_text_is_no_value(server):
    reply = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1, "user": '\\",[{:\\' * 600_000})
    assert reply.status_code == 200


def test_large_requests_share_a_bound_that_small_ones_pass(server):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {31 << 20}\r\n\r\n".encode()
    large = json.dumps({"messages": HELLO, "max_tokens": 1, "user": "a" * (20 << 20)})
    with capped(server), ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.create_connection(server.address)).sendall(head + bytes(30 << 20))
        server.wait_for("infermux_held_bytes", 90 << 20)
        assert server.http.post(CHAT, content=large).json()["error"]["code"] == "server_full"
        assert server.chat().choices
    server.wait_for("infermux_held_bytes", 0)
    assert server.http.post(CHAT, content=large).status_code == 200


def test_an_agents_request_is_taken(tmp_path):
    model = write_checkpoint(tmp_path / "model", max_position_embeddings=131_072)
    schema = {
        "type": "object",
        "properties": {name: {"type": "string", "description": words(40)} for name in "abc"},
    }
    tools = [{"name": f"tool_{n}", "description": words(100), "input_schema": schema} for n in range(100)]
    messages = []
    for n in range(600):
        call = {"type": "tool_use", "id": f"call_{n}", "name": "tool_1", "input": {"a": "north"}}
        result = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": "the ferry " * 45}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with serving(tmp_path, model, "--chat-template", TEMPLATE) as roomy:
        count = roomy.anthropic.messages.count_tokens(model="tiny", messages=HELLO + messages, tools=tools)
    assert 110_000 < count.input_tokens < 131_072
