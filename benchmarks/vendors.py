"""infermux in int8 against each runtime's own library, llama.cpp, and the bandwidth of the memory."""

import statistics
from functools import partial

from bandwidth import count_parameters, on_memory
from contenders import on_infermux, prompt_ids
from exports import checkpoint
from harness import (
    RATIO_COLUMNS,
    common_flags,
    interleave,
    median,
    print_heading,
    print_table,
    ratios,
    speeds,
)
from peers import Contenders, llama_cpp, vendors_of


def main() -> None:
    parser = common_flags(__doc__, rounds=15)
    parser.add_argument("--without-llama-cpp", action="store_true")
    parser.add_argument("--best-only", action="store_true", help="Only each vendor's faster way.")
    arguments = parser.parse_args()
    model, threads, prompt = arguments.model, arguments.threads, prompt_ids(arguments.model)
    llamas = {} if arguments.without_llama_cpp else llama_cpp(model, prompt, threads)
    contenders: Contenders = {}
    pairs = []
    for backend in arguments.backends:
        ours, vendors = (
            f"infermux `{backend}`",
            vendors_of(backend, model, prompt, threads, 1 if arguments.best_only else 2),
        )
        set_up = partial(on_infermux, prompt, model=model, backend=backend, weights="int8", threads=threads)
        contenders |= {ours: set_up, **vendors}
        pairs += [(ours, peer) for peer in (*vendors, *llamas)]
    results = interleave({**contenders, **llamas, "memory": partial(on_memory, threads)}, arguments.rounds)

    memory, parameters = results.pop("memory"), count_parameters(checkpoint(model))
    bandwidth = median(memory, "bytes_a_second")
    rows = []
    for name, rounds in results.items():
        by_round = zip(rounds, memory, strict=True)
        share = statistics.median(parameters * 1000 / a["tpot"] / b["bytes_a_second"] for a, b in by_round)
        rows.append([name, f"{median(rounds, 'total'):.0f}", *speeds(rounds), f"{share:.0%}"])
    print_heading(arguments)
    print(
        f"Memory reads at {bandwidth / 1e9:.1f} GB/s. At a byte for each of {parameters / 1e6:.0f} million "
        f"weights, that allows {bandwidth / parameters:.0f} tokens/s.\n"
    )
    print_table(["Library", "Request, ms", "Tokens/s", "First token, ms", "Share of that limit"], rows)
    print_table(["Ours", "Peer", *RATIO_COLUMNS], [[a, b, *ratios(results[a], results[b])] for a, b in pairs])


if __name__ == "__main__":
    main()
