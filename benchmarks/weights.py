"""int4 against int8 on each backend."""

from functools import partial

from contenders import on_infermux, prompt_ids
from harness import COMPARISON_COLUMNS, common_flags, comparison, interleave, print_heading, print_table


def main() -> None:
    arguments = common_flags(__doc__, rounds=9).parse_args()
    model, rows = arguments.model, []
    for backend in arguments.backends:
        run = partial(on_infermux, prompt_ids(model), model=model, backend=backend, threads=arguments.threads)
        contenders = {f"`{backend}` {kind}": partial(run, weights=kind) for kind in ("int4", "int8")}
        rows += comparison(interleave(contenders, arguments.rounds))
    print_heading(arguments)
    print_table(["Backend", *COMPARISON_COLUMNS], rows)


if __name__ == "__main__":
    main()
