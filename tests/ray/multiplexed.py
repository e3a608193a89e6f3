"""Three models on two replicas that keep one each. `test_replicas.py` isolates and runs this program."""

import socket
import sys
import time
from pathlib import Path

import httpx
import openai
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

import infermux
from infermux.server.ray import build
from infermux_conformance.checkpoint import write_checkpoint

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray probes outside addresses: isolate it."
model, folder = sys.argv[1:]
paths = {"a": model} | {name: str(write_checkpoint(Path(folder, name), seed=ord(name))) for name in "bc"}
settings, expected = {"backend": "onnxruntime", "weights": "float32", "threads": 1}, {}
for name, path in paths.items():
    with infermux.load(path, **settings) as engine, engine.create_session() as session:
        session.add_message("user", "Hello world")
        expected[name] = session.predict(max_new_tokens=8).text

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="sesame", max_retries=0, timeout=120)


def ask(name):
    request = {"messages": [{"role": "user", "content": "Hello world"}], "max_tokens": 8}
    assert client.chat.completions.create(model=name, **request).choices[0].message.content == expected[name]
    chunks = client.chat.completions.create(model=f"{name}-alias", stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[name]


def load(name):
    """A tiny model loads before Ray has told its routers where, and until then they pick any replica."""
    client.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    time.sleep(3)


def total(metric):
    """The samples that are not 0, over both replicas, whose start times tell them apart."""
    replicas = {}
    while len(replicas) < 2:
        text = client.get("http://127.0.0.1:8000/metrics", cast_to=str)
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        replicas[next(s.value for s in samples if s.name == "infermux_queue_seconds_created")] = samples
    return [s.value for samples in replicas.values() for s in samples if s.name == metric and s.value]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=folder)
try:
    settings["models"] = {name: {"model": path, "aliases": [f"{name}-alias"]} for name, path in paths.items()}
    serve.run(build(settings | {"replicas": 2, "models_per_replica": 1, "api_key": "sesame"}))
    load("a")
    load("b")
    for name in "ab" * 5:
        ask(name)
    assert total("infermux_model_loads") == [1, 1]

    assert httpx.head("http://127.0.0.1:8000/health").status_code == 200
    assert httpx.get("http://127.0.0.1:8000/v1/models").status_code == 401
    with pytest.raises(openai.NotFoundError, match="not served"):
        client.completions.create(model=paths["b"], prompt="Hello")
    with pytest.raises(openai.NotFoundError, match="is a chat model"):
        client.audio.transcriptions.create(model="a", file=b"sound")
    endless = {"max_tokens": -1, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model="a", prompt="Hello", stream=True, **endless) as left:
        next(left)
    wait_until(lambda: not total("infermux_open_sessions"))

    load("c")
    ask("c")
    wait_until(lambda: len(total("infermux_loaded_bytes")) == 2)
    assert total("infermux_model_loads") == [1, 1, 1]
    print("A third model took the place of another.")
finally:
    serve.shutdown()
    ray.shutdown()
