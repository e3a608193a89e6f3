"""Real `infermux serve` processes on loopback."""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import attrs
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"prompt": "Hello", "max_tokens": 90_000}


@attrs.define
class Server:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI
    http: httpx.Client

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
    command = [sys.executable, "-m", "infermux", "serve", "-m", model, "--name", "tiny", "--port", "0"]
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
            httpx.Client(base_url=url, headers=headers, timeout=60) as http,
        ):
            yield Server(process, url, client, http)
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        process.kill()
        process.wait()
