"""Eight clients against one through `infermux serve`. `batching.py` measures the same without it."""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from command_line import infermux_command
from contenders import prompt_ids
from harness import alternate, common_flags, median, print_heading, print_table, speed_ratio

#: Generates that many tokens after a prompt, and gives their count.
Client = Callable[[list[int], int], int]


def complete(port: int, stream: bool, prompt: list[int], tokens: int) -> int:
    """A plain client, because it shares the server's cores."""
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request))
        reply = connection.getresponse().read().decode()
    last = reply.split("\n\n")[-3].removeprefix("data: ") if stream else reply
    return int(json.loads(last)["usage"]["completion_tokens"])


@contextmanager
def serving(**settings: object) -> Iterator[int]:
    settings |= {"device": "cpu", "prefix_cache_bytes": 0}
    command = infermux_command("serve", "--quiet", port=0, **settings)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                if announced := re.match(r"Serving .*:(\d+)/v1", line):
                    yield int(announced[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The server did not start.")
        finally:
            server.terminate()


def trial(client: Client, prompts: list[list[int]], tokens: int) -> dict[str, float]:
    """From the first request to the last reply's end, so prefill counts."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        started = time.perf_counter()
        generated = sum(pool.map(lambda prompt: client(prompt, tokens), prompts))
        return {"seconds_a_token": (time.perf_counter() - started) / generated}


def compare(arguments: argparse.Namespace, backend: str, weights: str) -> Iterator[list[str]]:
    length, tokens = arguments.prompt_tokens, arguments.new_tokens
    text = prompt_ids(arguments.model, length + arguments.clients)
    prompts = [text[start : start + length] for start in range(arguments.clients)]
    with serving(model=arguments.model, backend=backend, weights=weights, threads=arguments.threads) as port:
        for replies, stream in (("Whole", False), ("Streamed", True)):
            run = partial(trial, partial(complete, port, stream), tokens=tokens)
            trials = {"alone": partial(run, prompts[:1]), "together": partial(run, prompts)}
            alone, together = alternate(trials, arguments.rounds).values()
            speeds = [f"{1 / median(rounds, 'seconds_a_token'):.1f}" for rounds in (alone, together)]
            yield [f"`{backend}`", weights, replies, *speeds, speed_ratio(together, alone, "seconds_a_token")]


def main() -> None:
    parser = common_flags(__doc__, rounds=5)
    parser.add_argument("--weights", nargs="+", default=["int8", "float32"])
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    rows = [row for b in arguments.backends for w in arguments.weights for row in compare(arguments, b, w)]
    print_heading(arguments)
    print(
        f"Each request has {arguments.prompt_tokens} + {arguments.new_tokens} tokens; prefill is timed too.\n"
    )
    columns = ["Backend", "Weights", "Replies", "One, tokens/s", f"{arguments.clients} together", "Ratio"]
    print_table(columns, rows)


if __name__ == "__main__":
    main()
