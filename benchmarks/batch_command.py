"""`infermux batch` against itself with one prompt at a time: the whole command, with its start."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from command_line import infermux_command
from harness import alternate, common_flags, median, print_heading, print_table, speed_ratio

import infermux

PASSAGE = Path(infermux.__file__).parent / "cli/measuring/passage.txt"
TASKS = ["Explain", "Translate into French", "Write a poem about", "Continue", "Ask a question about"]


def write_prompts(path: Path, count: int) -> None:
    """All different, and of 4 to 15 words."""
    words = PASSAGE.read_text(encoding="utf-8").split()
    starts = (7 * n % (len(words) - 16) for n in range(count))
    lines = (f"{n}. {TASKS[n % 5]}: {' '.join(words[at : at + 4 + n % 12])}\n" for n, at in enumerate(starts))
    path.write_text("".join(lines), encoding="utf-8")


def run_batch(source: Path, flags: list[str]) -> dict[str, float]:
    output = source.with_name("out.jsonl")
    output.unlink(missing_ok=True)
    started = time.perf_counter()
    subprocess.run(infermux_command("batch", source, "-o", output, *flags), check=True)
    seconds = time.perf_counter() - started
    results = [json.loads(line) for line in output.read_bytes().splitlines()]
    tokens = sum(result["response"]["body"]["usage"]["completion_tokens"] for result in results)
    return {"seconds": seconds, "tokens": tokens}


def main() -> None:
    parser = common_flags(__doc__, rounds=2)
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(source := Path(folder, "in.txt"), arguments.prompts)
        for backend in arguments.backends:
            flags = ["-m", arguments.model, "-b", backend, "--threads", str(arguments.threads)]
            subprocess.run(infermux_command("pull", *flags), check=True, stdout=sys.stderr)
            flags += ["--temperature", "0", "--max-new-tokens", str(arguments.new_tokens)]
            trials = {
                "alone": partial(run_batch, source, [*flags, "--max-sessions", "1"]),
                "together": partial(run_batch, source, flags),
            }
            alone, together = alternate(trials, arguments.rounds, warm_ups=0).values()
            figures = [f"{median(r, name):,.0f}" for r in (alone, together) for name in ("seconds", "tokens")]
            rows.append([f"`{backend}`", *figures, speed_ratio(together, alone, "seconds")])
    print_heading(arguments)
    print(f"{arguments.prompts:,} prompts, with replies of up to {arguments.new_tokens} tokens.\n")
    print_table(["Backend", "One at a time, s", "Tokens", "Batched, s", "Tokens", "Ratio"], rows)


if __name__ == "__main__":
    main()
