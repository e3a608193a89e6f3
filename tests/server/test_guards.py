"""Access, limits, clients that leave, and shutdown."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import httpx
import openai
import pytest
from servers import ENDLESS, send_raw, serving, wait_until

from infermux_conformance.checkpoint import write_checkpoint


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model whose replies can outlast any test."""
    return write_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, roomy):
    flags = ["--api-key", "sesame", "--allow-host", "box.test", "--allow-origin", "https://app.test"]
    flags += ["--max-sessions", "1", "--max-queue", "1", "--max-body-bytes", "1000", "--client-timeout", "1"]
    with serving(tmp_path_factory.mktemp("guarded"), roomy, *flags, key="sesame") as server:
        # Its short timeout could close a connection just as a client reuses it.
        server.http.headers.update(no_reuse := {"Connection": "close"})
        server.client = server.client.with_options(default_headers=no_reuse)
        server.anthropic = server.anthropic.with_options(default_headers=no_reuse)
        yield server


def test_it_listens_on_loopback(server):
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.test"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Host": "127.0.0.1.rebound.test:80"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://app.test"}, 403),
        ({"Origin": "http://localhost.app.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_host_and_origin(server, headers, status):
    assert server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code == status


def test_an_allowed_host_and_origin(guarded):
    headers = {"Host": "Box.test:80", "Origin": "https://app.test"}
    reply = guarded.http.get("/v1/models", headers=headers)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "https://app.test")
    headers |= {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert httpx.options(f"{guarded.url}/v1/completions", headers=headers).status_code == 200


def test_the_api_key(guarded):
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.client.with_options(api_key="sesam").models.list()
    assert caught.value.code == "invalid_api_key"
    assert guarded.http.get("/v1/models", headers={b"Authorization": b"Bearer \xff"}).status_code == 401
    assert [httpx.get(guarded.url + path).status_code for path in ("/metrics", "/health")] == [401, 200]


def test_anthropics_way_to_send_the_key(guarded):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "a"}]}
    assert guarded.anthropic.messages.count_tokens(**request).input_tokens > 0
    with pytest.raises(anthropic.AuthenticationError) as caught:
        guarded.anthropic.with_options(api_key="sesam").messages.count_tokens(**request)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


@pytest.mark.parametrize(("origin", "status"), [("http://box.test:81", 200), ("http://box.test:82", 403)])
def test_its_own_origin_passes_with_its_host(guarded, origin, status):
    assert (
        guarded.http.get("/health", headers={"Host": "box.test:81", "Origin": origin}).status_code == status
    )


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost: local"])
def test_headers_that_never_end(guarded, before, sent):
    with socket.create_connection(guarded.address, timeout=30) as connection:
        connection.sendall(before)
        while before and not connection.recv(1000).endswith(b"}"):
            pass
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_an_idle_connection_outlasts_the_clients_pools(server):
    with closing(HTTPConnection(*server.address, timeout=30)) as connection:
        for idle_seconds in (0, httpx.Limits().keepalive_expiry + 1):
            time.sleep(idle_seconds)
            connection.request("GET", "/health")
            assert json.load(connection.getresponse())["status"] == "ok"


def test_body_size(guarded):
    body = json.dumps({"prompt": "a"}).encode().ljust(1000)
    assert guarded.http.post("/v1/completions", content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):  # With a length, and chunked.
        reply = guarded.http.post("/v1/completions", content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_a_body_that_never_comes(guarded):
    with send_raw(guarded, {"prompt": "a"}, withheld=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_the_queue_holds_one_and_refuses_the_next(guarded):
    with ThreadPoolExecutor(1) as pool, send_raw(guarded, ENDLESS) as running:
        guarded.wait_for("infermux_open_sessions", 1)
        queued = pool.submit(guarded.chat)
        guarded.wait_for("infermux_open_requests", 2)
        with pytest.raises(openai.RateLimitError) as caught:
            guarded.chat()
        assert caught.value.response.headers["retry-after"] and not queued.done()
        running.close()
        assert queued.result().usage.completion_tokens == 8


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_places(guarded, stream):
    guarded.wait_for("infermux_open_sessions", 0)
    with send_raw(guarded, ENDLESS | {"stream": stream}):
        guarded.wait_for("infermux_open_sessions", 1)
        with send_raw(guarded, ENDLESS):
            guarded.wait_for("infermux_open_requests", 2)
        guarded.wait_for("infermux_open_requests", 1)
    guarded.wait_for("infermux_open_sessions", 0)
    assert guarded.metric("infermux_tokens_total", kind="generated") < ENDLESS["max_tokens"]
    assert guarded.chat().usage.completion_tokens == 8


def test_a_client_that_stops_reading_is_dropped(guarded):
    guarded.wait_for("infermux_open_sessions", 0)
    with send_raw(guarded, ENDLESS | {"stream": True, "n": 16, "logprobs": 20}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        guarded.wait_for("infermux_open_sessions", 0)


def test_sigterm_lets_running_replies_end(tmp_path, roomy):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(server.address) != 0

    request = {"max_tokens": 400, "n": 4}
    with serving(tmp_path, roomy) as server, ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.chat, **request)
        stream = server.chat(stream=True, stream_options={"include_usage": True}, **request)
        server.wait_for("infermux_open_sessions", 2)
        server.process.terminate()
        wait_until(refuses_connections)
        assert list(stream)[-1].usage.completion_tokens == whole.result().usage.completion_tokens == 1600
        assert server.process.wait(60) == 0


def test_mistakes_in_the_command(cli, server):
    assert "--port" in cli("serve", "--port", str(server.address[1]), fails=True).stderr
    assert "api_key" in cli("serve", env={"INFERMUX_API_KEY": ""}, fails=True).stderr
