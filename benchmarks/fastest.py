"""`mlc` against the fastest peer in each phase, and against the bandwidth of the memory."""

import argparse
import statistics
from functools import partial
from pathlib import Path

from bandwidth import on_memory
from command_line import convert
from contenders import on_infermux, on_llama_cpp, prompt_ids
from exports import gguf_export
from harness import common_flags, interleave, median, print_heading, print_table, speed_ratio
from llama_bench import on_llama_bench
from peers import Contenders, vendors_of

_FILES = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


def peers_of(arguments: argparse.Namespace, weights: str, prompt: list[int]) -> Contenders:
    peers: Contenders = {}
    for kind in _FILES[weights]:
        file = gguf_export(arguments.model, kind)
        if "llama.cpp" in arguments.peers:
            peers[f"llama.cpp {kind}"] = partial(on_llama_cpp, prompt, file, arguments.threads, True)
        for name, _, program in (given.partition("=") for given in arguments.llama_bench):
            peers[f"{name} {kind}"] = partial(
                on_llama_bench, Path(program), file, len(prompt), arguments.threads
            )
    for runtime in sorted({"onnxruntime", "openvino"} & set(arguments.peers)) if weights == "int8" else ():
        peers |= vendors_of(runtime, arguments.model, prompt, arguments.threads, ways=1)
    return peers


def converted_bytes(model: str, weights: str) -> int:
    folder = convert(model, backend="mlc", weights=weights)
    return sum(shard.stat().st_size for shard in folder.glob("*.bin"))


def main() -> None:
    parser = common_flags(__doc__, rounds=9)
    parser.add_argument("--weights", nargs="+", choices=_FILES, default=list(_FILES))
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--peers", nargs="*", default=["llama.cpp", "onnxruntime", "openvino"])
    parser.add_argument("--llama-bench", nargs="+", default=[], metavar="NAME=PATH", help="Further peers.")
    parser.add_argument("--warm-ups", type=int, default=1)
    arguments = parser.parse_args()
    prompt = prompt_ids(arguments.model, arguments.prompt_tokens)
    print_heading(arguments)
    for weights in arguments.weights:
        size, name = converted_bytes(arguments.model, weights), f"infermux `mlc` {weights}"
        settings = {
            "model": arguments.model,
            "backend": "mlc",
            "weights": weights,
            "threads": arguments.threads,
        }
        contenders = {name: partial(on_infermux, prompt, **settings), **peers_of(arguments, weights, prompt)}
        results = interleave(
            contenders | {"memory": partial(on_memory, arguments.threads)},
            arguments.rounds,
            arguments.warm_ups,
        )
        memory, ours = results.pop("memory"), results[name]
        rows = [
            [
                peer,
                f"{1000 * len(prompt) / median(rounds, 'ttft'):.0f}",
                f"{1000 / median(rounds, 'tpot'):.1f}",
                f"{median(rounds, 'peak_bytes') / 1e6:.0f}",
                *("" if peer == name else speed_ratio(ours, rounds, x) for x in ("ttft", "tpot")),
            ]
            for peer, rounds in results.items()
        ]
        header = ["Library", "Prefill, tokens/s", "Decoding, tokens/s", "Peak memory, MB"]
        print_table([*header, "Prefill ratio", "Decoding ratio"], rows)
        shares = (size * 1000 / a["tpot"] / b["bytes_a_second"] for a, b in zip(ours, memory, strict=True))
        print(
            f"Memory reads at {median(memory, 'bytes_a_second') / 1e9:.1f} GB/s. In decoding, our "
            f"{size / 1e6:.0f} MB of weights alone take {statistics.median(shares):.0%} of that.\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
