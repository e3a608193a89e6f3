"""infermux in int8 against each runtime's own library on its own int8 export."""

import argparse
from functools import partial
from pathlib import Path

from contenders import MODEL, on_infermux, on_onnxruntime_genai, on_openvino_genai, prompt_ids
from harness import COMPARISON_COLUMNS, comparison, interleave, print_table, processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", type=Path, help="the folder that holds genai-int8 and intel-int8")
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    prompt, threads = prompt_ids(MODEL), arguments.threads
    intel = partial(on_openvino_genai, prompt, arguments.exports / "intel-int8", threads)
    peers = {
        "onnxruntime": {
            "onnxruntime-genai": partial(
                on_onnxruntime_genai, prompt, arguments.exports / "genai-int8", threads
            )
        },
        "openvino": {
            "openvino-genai, paged": partial(intel, "PA"),
            "openvino-genai, stateful": partial(intel, "SDPA"),
        },
    }
    print(f"{MODEL}, {processor()}, {threads} threads, median of {arguments.rounds} rounds (quartiles)\n")
    rows = []
    for backend in arguments.backends:
        ours = partial(on_infermux, prompt, model=MODEL, backend=backend, weights="int8", threads=threads)
        results = interleave({f"infermux `{backend}`": ours, **peers[backend]}, arguments.rounds)
        rows += comparison(results)
    print_table(["Library", *COMPARISON_COLUMNS], rows)


if __name__ == "__main__":
    main()
