"""The KL divergence of each backend on a GGUF file, from that file's own weights in float32."""

import argparse
from pathlib import Path

from accuracy import logprobs
from contenders import prompt_ids
from exports import gguf_export
from harness import BACKENDS, MODEL, print_table, processor

from infermux.cli.measuring.accuracy import mean_divergence

_TYPES = ["F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backends", nargs="+", default=[*BACKENDS, "llamacpp"])
    parser.add_argument("--types", nargs="+", default=_TYPES)
    parser.add_argument("--files", nargs="+", type=Path, help="Files of --model, in place of --types.")
    parser.add_argument("--tokens", type=int, default=384)
    arguments = parser.parse_args()
    ids, rows = prompt_ids(arguments.model, arguments.tokens), []
    for file in arguments.files or [gguf_export(arguments.model, kind) for kind in arguments.types]:
        exact = logprobs(ids, str(file), backend="reference")
        found = (logprobs(ids, str(file), backend=backend) for backend in arguments.backends)
        rows.append([file.stem, *(f"{mean_divergence(exact, actual):.4f}" for actual in found)])
    print(f"{arguments.model}, {processor()}\n")
    print_table(["File", *(f"`{backend}`" for backend in arguments.backends)], rows)


if __name__ == "__main__":
    main()
