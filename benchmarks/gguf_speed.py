"""GGUF files: `llamacpp` and `mlc` against llama.cpp itself, and each backend against its own int8."""

from functools import partial
from pathlib import Path

from contenders import on_infermux, on_llama_cpp, prompt_ids
from exports import gguf_export
from harness import RATIO_COLUMNS, common_flags, interleave, print_heading, print_table, ratios, speeds

_PARTS = ["llama.cpp", "int8"]


def main() -> None:
    parser = common_flags(__doc__, rounds=7)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--files", nargs="+", type=Path, help="Files of --model, in place of --types.")
    parser.add_argument("--against", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()
    files = arguments.files or [gguf_export(arguments.model, kind) for kind in arguments.types]
    prompt, threads, rows = prompt_ids(arguments.model), arguments.threads, []
    ours = partial(on_infermux, prompt, threads=threads)

    for file in files if "llama.cpp" in arguments.against else ():
        peers = {
            f"llama.cpp, {name} attention": partial(on_llama_cpp, prompt, file, threads, flash)
            for name, flash in (("flash", True), ("plain", False))
        }
        backends = ["llamacpp", *({"mlc"} & set(arguments.backends))]
        own = {backend: partial(ours, model=file, backend=backend) for backend in backends}
        results = interleave(own | peers, arguments.rounds)
        rows += [
            [
                file.stem,
                f"`{backend}`",
                *speeds(results[backend]),
                peer,
                *ratios(results[backend], results[peer]),
            ]
            for backend in own
            for peer in peers
        ]
    for backend in arguments.backends if "int8" in arguments.against else ():
        own = {file.stem: partial(ours, model=file, backend=backend) for file in files}
        int8 = partial(ours, model=arguments.model, backend=backend, weights="int8")
        results = interleave(own | {"int8": int8}, arguments.rounds)
        rows += [
            [
                name,
                f"`{backend}`",
                *speeds(results[name]),
                "its int8",
                *ratios(results[name], results["int8"]),
            ]
            for name in own
        ]
    print_heading(arguments)
    print_table(["File", "Backend", "Tokens/s", "First token, ms", "Against", *RATIO_COLUMNS], rows)


if __name__ == "__main__":
    main()
