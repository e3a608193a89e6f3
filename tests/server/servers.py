"""Real `infermux serve` processes on loopback."""

import base64
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import attrs
import httpx
import openai
import pydantic
from prometheus_client.parser import text_string_to_metric_families

from infermux_conformance.tool_formats import FORMATS

TEMPLATE = FORMATS["hermes"][0] + "{{ '<think>' if add_generation_prompt and enable_thinking }}"

ENDLESS = {"prompt": "Hello", "max_tokens": 90_000}


@attrs.define
class Server:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI
    anthropic: anthropic.Anthropic
    http: httpx.Client
    log: Path

    @property
    def address(self):
        return "127.0.0.1", urlsplit(self.url).port

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples or labels, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value)

    def chat(self, content="Hello world", **parameters):
        defaults = {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 8}
        return self.client.chat.completions.create(**defaults | parameters)

    def complete(self, prompt="Hello world", **parameters):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt} | parameters)


def events_of(reply):
    """Each server-sent event's data, whose `type` must be the event's name."""
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    pairs = [
        re.fullmatch(r"event: (.+)\ndata: (.+)", text).groups() for text in reply.text.split("\n\n")[:-1]
    ]
    events = [json.loads(data) for _, data in pairs]
    assert [event["type"] for event in events] == [name for name, _ in pairs]
    return events


def valid(kind, value):
    """The clients build their types without checking them."""
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(value), strict=True)


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def alone(engine, *turns, options=None, **request):
    """The library's reply."""
    with engine.create_session(**options or {}) as session:
        for role, content, *more in turns or [("user", "Hello world")]:
            session.add_message(role, content, **dict(*more))
        return session.predict(**{"max_new_tokens": 8} | request)


def send_raw(server, request, *, withheld=0):
    """An open connection that has sent a completion request, but for its last `withheld` bytes."""
    body = json.dumps(request)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    head += f"Authorization: {server.http.headers['authorization']}\r\n\r\n"
    connection = socket.create_connection(server.address, timeout=60)
    connection.sendall((head + body[: len(body) - withheld]).encode())
    return connection


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, model, *flags, key="unused"):
    """Whatever the tests do, the server must log no traceback, and end cleanly on SIGTERM."""
    log = folder / "server.log"
    command = [sys.executable, "-m", "infermux", "serve", "--port", "0"]
    command += ["-m", model, "--name", "tiny"] if model else []
    command += ["--backend", "onnxruntime", "--weights", "float32", "--threads", "1", *flags]
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving .* on (http://\S+)/v1", log.read_text())

    try:
        url = wait_until(announced, 180)[1]
        headers = {"Authorization": f"Bearer {key}"}
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60) as client,
            anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=60) as other,
            httpx.Client(base_url=url, headers=headers, timeout=60) as http,
        ):
            yield Server(process, url, client, other, http, log)
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        process.kill()
        process.wait()
