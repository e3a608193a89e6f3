"""The built-in backends on the CPU, from the same checkpoint: the first one against the rest."""

from functools import partial

from contenders import on_infermux, prompt_ids
from harness import COMPARISON_COLUMNS, common_flags, comparison, interleave, print_heading, print_table


def main() -> None:
    parser = common_flags(__doc__, rounds=9)
    parser.add_argument("--weights", default="int8")
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("model", "weights", "threads")}
    contender = partial(on_infermux, prompt_ids(arguments.model), **settings)
    results = interleave(
        {name: partial(contender, backend=name) for name in arguments.backends}, arguments.rounds
    )
    print_heading(arguments)
    print_table([f"Backend, {arguments.weights}", *COMPARISON_COLUMNS], comparison(results))


if __name__ == "__main__":
    main()
