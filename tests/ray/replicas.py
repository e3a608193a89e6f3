"""Two Ray Serve replicas, one of which dies. It is a program: `test_replicas.py` isolates and runs it."""

import socket
import sys
import time

import openai
import ray
from ray import serve

import infermux
from infermux.server.ray import build

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray probes outside addresses: isolate it."
model, folder = sys.argv[1:]
settings = {"model": model, "backend": "onnxruntime", "weights": "float32", "threads": 1}
with infermux.load(**settings) as engine, engine.create_session() as session:
    session.add_message("user", "Hello world")
    expected = session.predict(max_new_tokens=8).text

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="sesame", max_retries=0, timeout=120)
request = {"model": "tiny", "messages": [{"role": "user", "content": "Hello world"}], "max_tokens": 8}


def ask():
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    chunks = client.chat.completions.create(stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def replicas_that_have_answered():
    """Each replica has metrics of its own, in which its start time tells it apart."""
    scrapes = [client.get("http://127.0.0.1:8000/metrics", cast_to=str).splitlines() for _ in range(40)]
    return {
        next(line for line in lines if line.startswith("infermux_queue_seconds_created"))
        for lines in scrapes
        if any(line.startswith('infermux_tokens_total{kind="generated"') for line in lines)
    }


ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=folder)
try:
    serve.run(build(settings | {"replicas": 2, "name": "tiny", "api_key": "sesame"}))
    deadline = time.monotonic() + 60
    while len(replicas_that_have_answered()) < 2:
        assert time.monotonic() < deadline
        for _ in range(5):
            ask()
    try:
        client.with_options(api_key="wrong").models.list()
    except openai.AuthenticationError:
        print("A wrong key was refused.")

    first = client.responses.create(model="tiny", input="Hello world", max_output_tokens=2)
    for _ in range(10):
        client.responses.create(model="tiny", input="On", previous_response_id=first.id, max_output_tokens=2)
    print("Any replica went on from a response.")

    names = [actor for actor in ray.util.list_named_actors(True) if "#infermux#" in actor["name"]]
    assert len(names) == 2
    victim = ray.get_actor(**names[0])
    ray.kill(victim)
    try:
        while True:  # The kill is asynchronous, and a request that is under way on that replica is lost.
            ray.get(victim.__ray_ready__.remote(), timeout=60)
    except ray.exceptions.RayActorError:
        pass
    for _ in range(20):
        ask()
    print("Two replicas answered, and then one.")
finally:
    serve.shutdown()
    ray.shutdown()
