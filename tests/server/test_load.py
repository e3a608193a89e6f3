"""A bounded run of mixed requests, some of them broken or abandoned."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
from servers import send_raw, serving

CLIENTS, REQUESTS, WARM_UP = 16, 1000, 200
_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1e-320,
    1e308,
    10**30,
    "",
    "\0",
    "(",
    [],
    [[]],
    [{}],
    {},
    {"a": 1},
    {"-1": 1},
]
_FIELDS = ["messages", "n", "stop", "seed", "temperature", "top_p", "top_k", "min_p", "logit_bias", "tools"]
_FIELDS += ["tool_choice", "response_format", "regex", "grammar", "stream_options", "repetition_penalty"]


def one_request(server, number):
    rng = random.Random(number)
    prompt = " ".join(rng.choices(["the", "ferry", "island", "winter", "很"], k=rng.randint(1, 30)))
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 6}
    body |= {"temperature": 1, "seed": number}

    def post(path="/v1/chat/completions", **content):
        return server.http.post(path, **content)

    match number % 10:
        case 0:
            assert len(post(json=body | {"n": 2, "logprobs": True}).json()["choices"]) == 2
        case 1:
            assert post(json=body | {"stream": True}).text.endswith("data: [DONE]\n\n")
        case 2:
            assert post("/v1/completions", json={"prompt": prompt, "stop": "e"}).status_code == 200
        case 3:
            schema = {"type": "json_schema", "json_schema": {"schema": {"const": number}}}
            reply = post(json=body | {"response_format": schema}).json()
            assert reply["choices"][0]["message"]["content"].strip() == str(number)
        case 4:  # Leaves in the middle of a stream.
            with send_raw(server, {"prompt": prompt, "max_tokens": 300, "stream": True}) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
        case 5:  # Leaves at once, or before the body is whole.
            send_raw(server, {"prompt": prompt, "max_tokens": 300}, withheld=rng.choice([0, 0, 5])).close()
        case 6:
            assert post(content=rng.randbytes(rng.randint(0, 200))).status_code == 400
        case 7:
            assert post("/v1/completions", json={"prompt": "z " * 600}).status_code == 400
        case _:
            odd = {rng.choice(_FIELDS): rng.choice(_ODD_VALUES)}
            assert post(json=body | odd).status_code in (200, 400), odd


def test_a_thousand_mixed_requests(tmp_path, checkpoint):
    with serving(tmp_path, checkpoint) as server, ThreadPoolExecutor(CLIENTS) as clients:

        def memory_after(numbers):
            list(clients.map(lambda number: one_request(server, number), numbers))
            server.wait_for("infermux_open_requests", 0)
            server.wait_for("infermux_open_sessions", 0)
            return psutil.Process(server.process.pid).memory_info().rss

        early, late = memory_after(range(WARM_UP)), memory_after(range(WARM_UP, REQUESTS))
        print(f"Resident memory: {early >> 20} MiB, then {late >> 20} MiB")
        assert late <= 1.1 * early
        assert 'status="5' not in server.http.get("/metrics").text


def test_two_hundred_requests_at_once_all_wait_their_turn(server):
    with ExitStack() as stack:
        request = {"prompt": "a", "max_tokens": 1}
        connections = [stack.enter_context(send_raw(server, request, withheld=1)) for _ in range(200)]
        server.wait_for("infermux_open_requests", 200)
        for connection in connections:
            connection.sendall(b"}")
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}
