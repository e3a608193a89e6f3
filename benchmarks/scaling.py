"""One request in a new process, with the usual prompt and with one ten times as long. For Linux."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from contenders import PROMPT_TOKENS, on_infermux, prompt_ids
from harness import Trial, alternate, common_flags, median, own_peak_bytes, print_heading, print_table

_COLUMNS = {
    "New process to first token, ms": "start",
    "Request, ms": "total",
    "Peak memory, MB": "peak",
}


def in_new_process(set_up: Callable[[], Trial]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_request, set_up, time.time()).result()


def _first_request(set_up: Callable[[], Trial], spawned: float) -> dict[str, float]:
    trial = set_up()
    ready = time.time()
    figures = trial()
    return {
        **figures,
        "start": (ready - spawned) * 1000 + figures["ttft"],
        "peak": own_peak_bytes() / 1e6,
    }


def main() -> None:
    from peers import vendors_of, with_our_cache  # Each new process imports this file.

    parser = common_flags(__doc__, rounds=3)
    parser.add_argument("--factor", type=int, default=10, help="of the long prompt's length")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every new process would compile its Python.
    model, threads = arguments.model, arguments.threads
    results = []
    for length in (PROMPT_TOKENS, PROMPT_TOKENS * arguments.factor):
        prompt, contenders = prompt_ids(model, length), {}
        for backend in arguments.backends:
            ours = partial(on_infermux, prompt, model=model, backend=backend, weights="int8", threads=threads)
            contenders |= {f"infermux `{backend}`": ours, **vendors_of(backend, model, prompt, threads)}
            contenders |= with_our_cache(backend, model, prompt, threads)
        trials = {name: partial(in_new_process, set_up) for name, set_up in contenders.items()}
        # The one round of warming up converts the model, and reads its files.
        results.append(alternate(trials, arguments.rounds, warm_ups=0 if results else 1))
    short, long = results
    rows = []
    for name in short:
        time_growth = median(long[name], "total") / median(short[name], "total")
        more_memory = median(long[name], "peak") - median(short[name], "peak")
        usual = [f"{median(short[name], figure):.0f}" for figure in _COLUMNS.values()]
        longer = [
            f"{median(long[name], 'total'):.0f} ({time_growth:.1f}×)",
            f"{median(long[name], 'peak'):.0f} ({more_memory:+.0f})",
        ]
        rows.append([name, *usual, *longer])
    print_heading(arguments)
    print_table(["Library", *_COLUMNS, f"Request of {length} tokens, ms", "Its peak, MB"], rows)


if __name__ == "__main__":
    main()
