"""A hybrid and a mixture of experts in int8, against each runtime's own library and memory bandwidth."""

import argparse
import statistics
import subprocess
from functools import partial
from typing import Any

from bandwidth import on_memory
from contenders import on_infermux, prompt_ids
from harness import MODEL, RATIO_COLUMNS, common_flags, interleave, print_heading, print_table, ratios, speeds
from peers import vendors_of
from random_models import SHAPES, as_multimodal, random_checkpoint, weights_a_token, with_layers


def compare(name: str, config: dict[str, Any], arguments: argparse.Namespace) -> None:
    """One runtime at a time, since all their copies of a model with experts would not fit in memory."""
    model, prompt, threads = random_checkpoint(name, config), prompt_ids(MODEL), arguments.threads
    weights, rows, pairs, notes = weights_a_token(config), [], [], []
    for backend in arguments.backends:
        source = as_multimodal(model) if backend == "onnxruntime" else model
        try:
            vendors = (
                {} if arguments.without_vendors else vendors_of(backend, str(source), prompt, threads, ways=1)
            )
        except subprocess.CalledProcessError:
            vendors = {}
            notes.append(f"The exporter of `{backend}`'s vendor fails on this model.")
        ours = f"infermux `{backend}`"
        set_up = partial(on_infermux, prompt, model=model, backend=backend, weights="int8", threads=threads)
        results = interleave(
            {ours: set_up, **vendors, "memory": partial(on_memory, threads)}, arguments.rounds
        )
        memory = results.pop("memory")
        for library, rounds in results.items():
            by_round = zip(rounds, memory, strict=True)
            share = statistics.median(weights * 1000 / a["tpot"] / b["bytes_a_second"] for a, b in by_round)
            rows.append([library, *speeds(rounds), f"{share:.0%}"])
        pairs += [[ours, vendor, *ratios(results[ours], results[vendor])] for vendor in vendors]
    arguments.model = f"Random weights in the shape of {name}, {config['num_hidden_layers']} layers"
    print_heading(arguments)
    print(f"A token reads {weights / 1e6:.0f} million weights.", *notes, end="\n\n")
    print_table(["Library", "Tokens/s", "First token, ms", "Share of the bandwidth limit"], rows)
    print_table(["Ours", "Peer", *RATIO_COLUMNS], pairs)


def main() -> None:
    parser = common_flags(__doc__, rounds=5)
    parser.set_defaults(model=None)
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--without-vendors", action="store_true")
    arguments = parser.parse_args()
    if arguments.model not in (None, *SHAPES):
        parser.error(f"--model is one of {', '.join(SHAPES)}")
    for name in [arguments.model] if arguments.model else SHAPES:
        layers = arguments.layers or SHAPES[name]["num_hidden_layers"]
        compare(name, with_layers(SHAPES[name], layers), arguments)


if __name__ == "__main__":
    main()
