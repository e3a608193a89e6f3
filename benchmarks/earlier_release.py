"""This checkout against an earlier one: speed, closeness to float32, and the memory of conversion.

Make the earlier one with `git worktree add PATH COMMIT`.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from command_line import peak_megabytes
from contenders import load, on_infermux, prompt_ids
from harness import RATIO_COLUMNS, Trial, common_flags, interleave, print_heading, print_table, ratios

_TOKENS = 384


def import_path(tree: Path) -> list[str]:
    return [str(tree.absolute() / folder) for folder in ("core", "plugins")]


def in_tree(tree: Path, set_up: Callable[..., Trial], *arguments: Any, **settings: Any) -> Trial:
    """In a process that has not imported infermux yet. mlc's compiler inherits the variable."""
    sys.path[:0] = import_path(tree)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    return set_up(*arguments, **settings)


def on_divergence(ids: list[int], exact_file: Path, **settings: Any) -> Trial:
    from infermux.cli.measuring.accuracy import mean_divergence  # Only now is its tree chosen.

    actual = load(**settings).create_session().next_logprobs(ids)
    return lambda: {"kl": mean_divergence(np.load(exact_file), actual)}


def conversion_megabytes(tree: Path, settings: dict[str, Any]) -> float:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*import_path(tree), *sys.path])}
    return peak_megabytes("convert", environment=environment, device="cpu", **settings)


def save_exact(ids: list[int], model: str, file: Path) -> Trial:
    np.save(file, load(model, backend="reference").create_session().next_logprobs(ids))
    return dict


def main() -> None:
    parser = common_flags(__doc__, rounds=9)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("--weights", default="int8")
    arguments, rows = parser.parse_args(), []
    trees = {"now": Path(__file__).parents[1], "earlier": arguments.earlier}
    prompt, ids = prompt_ids(arguments.model), prompt_ids(arguments.model, _TOKENS)
    common = {name: getattr(arguments, name) for name in ("model", "weights", "threads")}
    with tempfile.TemporaryDirectory() as folder:
        # In another process: a child's peak memory starts from its parent's.
        exact = Path(folder, "exact.npy")
        interleave({"exact": partial(save_exact, ids, arguments.model, exact)}, 0, 0)
        for backend in arguments.backends:
            settings = {x: common | {"backend": backend, "cache_dir": Path(folder, x)} for x in trees}
            peaks = [f"{conversion_megabytes(trees[x], settings[x]):.0f}" for x in trees]
            closeness = {
                x: partial(in_tree, trees[x], on_divergence, ids, exact, **settings[x]) for x in trees
            }
            divergences = [f"{found['kl']:.4f}" for (found,) in interleave(closeness, 1, 0).values()]
            speed = {x: partial(in_tree, trees[x], on_infermux, prompt, **settings[x]) for x in trees}
            # Two processes of the same code can differ by a tenth, so each round has new ones.
            rounds = [interleave(speed, 1, 1) for _ in range(arguments.rounds)]
            now, earlier = ([one[x][0] for one in rounds] for x in trees)
            rows.append([f"`{backend}`", *ratios(now, earlier), " / ".join(divergences), " / ".join(peaks)])
    print_heading(arguments)
    print_table(["Backend", *RATIO_COLUMNS, "KL, now / earlier", "Conversion, MB"], rows)


if __name__ == "__main__":
    main()
