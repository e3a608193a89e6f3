"""What a stream, `/health` and the server's memory suffer while another client sends the worst requests."""

import argparse
import base64
import http.client
import io
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
from harness import MODEL, print_table, processor
from PIL import Image
from serving import serving

BODY_LIMIT = 32 << 20
HELLO = [{"role": "user", "content": "Hello"}]


def words(characters: int) -> str:
    return "the quick brown fox " * (characters // 20)


def said(content: object, times: int = 1) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": content}] * times}


def constrained(schema: object) -> dict[str, object]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def blank_image() -> dict[str, object]:
    Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chain(length: int) -> dict[str, object]:
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


REQUESTS: dict[str, Callable[[], dict[str, object]]] = {
    "Nothing unusual": dict,
    "Ten million wrong items": lambda: said([0] * 10_000_000),
    "Eight million arrays": lambda: {"metadata": [[]] * 8_000_000},
    "240,000 unknown keys": lambda: {f"k{n}": 0 for n in range(240_000)},
    "99,000 parts": lambda: said([{"type": "text", "text": "a"}] * 99_000),
    "10,000 empty messages": lambda: said("", 10_000),
    "32 messages of 1 MB": lambda: said(words(1_000_000), 32),
    "32 MiB with one emoji": lambda: said(words(BODY_LIMIT - 200) + "🙂"),
    "32 MiB of escapes": lambda: said('\\"' * (BODY_LIMIT // 4 - 50)),
    "1 MB of earlier thoughts": lambda: {
        "messages": [{"role": "assistant", "reasoning": words(1_000_000)}, *HELLO]
    },
    "A tool of 30 MB": lambda: {
        "tools": [{"type": "function", "function": {"name": "f", "description": words(30_000_000)}}]
    },
    "200 images of 64 million pixels": lambda: said([blank_image()] * 200),
    "5,000 chained `$ref`s": lambda: constrained(chain(5000)),
    "5,000 optional properties": lambda: constrained(
        {"properties": {f"p{n}": {"type": "integer"} for n in range(5000)}}
    ),
    "`a?` 100,000 times": lambda: {"regex": "a?" * 100_000},
    "Nested repetitions": lambda: {"regex": "((a{1000}){1000}){1000}"},
    "16 choices with 20 alternatives": lambda: {"n": 16, "logprobs": True, "top_logprobs": 20},
    "A prompt that fills the window": lambda: said(words(40_000)),
}


@contextmanager
def calling(port: int, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        with connection.getresponse() as reply:
            yield reply


def longest_gap(moments: Iterator[object], begun: threading.Event, ended: threading.Event) -> float:
    times = []
    for _ in moments:
        times.append(time.perf_counter())
        begun.set()
        if ended.is_set() and len(times) > 1:
            break
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def trial(port: int, server: psutil.Process, body: bytes) -> list[str]:
    memory = [server.memory_info().rss]

    def tokens() -> Iterator[bytes]:
        request = {"prompt": "Once upon a time", "max_tokens": -1, "ignore_eos": True, "stream": True}
        with calling(port, "/v1/completions", json.dumps(request | {"logprobs": 0}).encode()) as reply:
            yield from reply

    def checks() -> Iterator[bytes]:
        while True:
            with calling(port, "/health") as reply:
                yield reply.read()
            time.sleep(0.02)

    def samples() -> Iterator[None]:
        while True:
            memory.append(server.memory_info().rss)
            yield time.sleep(0.002)

    ended, watches = threading.Event(), []
    with ThreadPoolExecutor(3) as pool:
        for moments in (tokens(), checks(), samples()):
            watches.append(pool.submit(longest_gap, moments, begun := threading.Event(), ended))
            begun.wait(60)
        try:
            started = time.perf_counter()
            with calling(port, "/v1/chat/completions", body) as reply:
                reply.read()
            seconds = time.perf_counter() - started
        finally:
            ended.set()
    times = [f"{value:.2f}" for value in (seconds, watches[0].result(), watches[1].result())]
    return [str(reply.status), *times, f"{(max(memory) - memory[0]) / 1e6:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="Only the requests with this in their name.")
    arguments = parser.parse_args()
    settings, rows = {name: getattr(arguments, name) for name in ("model", "backend", "threads")}, []
    for name, request in REQUESTS.items():
        if arguments.only in name:
            body = json.dumps({"messages": HELLO, "max_tokens": 8} | request(), ensure_ascii=False).encode()
            with serving(**settings) as port:  # A new one, so that no freed memory hides the growth.
                (server,) = psutil.Process().children()
                rows.append([name, *trial(port, server, body)])
    print(f"{arguments.model} on {arguments.backend}, {processor()}, {arguments.threads} threads\n")
    print("The growth of memory includes the KV cache.\n")
    print_table(["Request", "Status", "Seconds", "Stream's gap, s", "`/health`, s", "Memory, MB"], rows)


if __name__ == "__main__":
    main()
