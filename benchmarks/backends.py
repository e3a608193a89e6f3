"""The built-in backends against each other on the CPU, through the same API and from the same checkpoint."""

import argparse
from functools import partial

from contenders import MODEL, on_infermux, prompt_ids
from harness import COMPARISON_COLUMNS, comparison, interleave, print_table, processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", default="int8")
    parser.add_argument(
        "--backends", nargs="+", default=["mlc", "onnxruntime", "openvino"], help="the first against the rest"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="at least 2")
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("model", "weights", "threads")}
    contender = partial(on_infermux, prompt_ids(arguments.model), device="cpu", **settings)
    results = interleave(
        {name: partial(contender, backend=name) for name in arguments.backends}, arguments.rounds
    )
    print("{model}, {weights}, {threads} threads".format(**settings), end=", ")
    print(f"{processor()}, median of {arguments.rounds} rounds (quartiles)\n")
    print_table(["Backend", *COMPARISON_COLUMNS], comparison(results))


if __name__ == "__main__":
    main()
