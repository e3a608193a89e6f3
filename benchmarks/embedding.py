"""infermux against sentence-transformers on PyTorch, ONNX Runtime and OpenVINO, on passages of mixed length.

The peers' pins conflict with infermux's, so they run in an environment of their own:

    python3 -m venv PEERS && PEERS/bin/pip install "sentence-transformers[onnx,openvino]"
"""

import json
import os
import pydoc_data.topics
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from command_line import peak_megabytes
from harness import Trial, alternate, common_flags, median, print_heading, print_table, speed_ratio

PEERS = ["torch", "onnx", "openvino", "onnx-int8", "openvino-int8"]
LEAST_COSINE = 0.995


def passages(count: int) -> list[str]:
    """Runs of 5 to 180 words from Python's reference manual. Short ones are the commonest."""
    words = " ".join(pydoc_data.topics.topics.values()).split()
    words, rng = [word for word in words if any(map(str.isalpha, word))], random.Random(0)
    starts = [rng.randrange(len(words) - 180) for _ in range(count)]
    return [" ".join(words[start : start + round(5 * 36 ** rng.random())]) for start in starts]


@contextmanager
def contender(python: str, job: dict[str, object], folder: Path) -> Iterator[Trial]:
    """A process that embeds every passage once for each trial."""
    command = [python, str(Path(__file__).with_name("embedding_contender.py")), json.dumps(job)]
    limits = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(job["threads"]))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder, env=os.environ | limits
    ) as process:

        def answer() -> dict[str, float]:
            for line in process.stdout:  # The libraries print too.
                if line.startswith('{"seconds"'):
                    return json.loads(line)
            sys.exit(f"{job['name']} failed.")

        def trial() -> dict[str, float]:
            time.sleep(0.25)  # Lets the last contender's threads stop spinning.
            print(file=process.stdin, flush=True)
            return answer()

        answer()
        yield trial


def lowest_cosine(folder: Path, name: str) -> float:
    vectors, exact = (np.load(folder / f"{x}.npy") for x in (name, "torch"))
    return float(
        ((vectors * exact).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(exact, axis=1)).min()
    )


def main() -> None:
    parser = common_flags(__doc__, rounds=5)
    parser.set_defaults(model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("peers_python", help="PEERS/bin/python")
    parser.add_argument("--peers", nargs="*", default=PEERS[1:], choices=PEERS[1:], help="besides torch")
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--memory", action="store_true", help="only our memory, and for ten times as many")
    arguments = parser.parse_args()
    common = {"model": arguments.model, "threads": arguments.threads}
    ours = {
        f"infermux {x}": common | {"backend": x, "weights": arguments.weights} for x in arguments.backends
    }
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        if arguments.memory:
            return print_memory(ours, arguments.passages, folder)
        (folder / "passages.json").write_text(json.dumps(passages(arguments.passages)))
        peers, python = ["torch", *arguments.peers], str(Path(arguments.peers_python).absolute())
        jobs = dict.fromkeys(peers, (python, common)) | {x: (sys.executable, job) for x, job in ours.items()}
        trials = {
            x: stack.enter_context(contender(program, job | {"name": x}, folder))
            for x, (program, job) in jobs.items()
        }
        results = alternate(trials, arguments.rounds, warm_ups=0)
        cosines = {x: lowest_cosine(folder, x) for x in results}
    accurate = [x for x in peers[1:] if cosines[x] >= LEAST_COSINE]
    rival = min(accurate, key=lambda x: median(results[x], "seconds"), default="torch")
    print_heading(arguments)
    rows = [
        [
            x if x in ours else f"sentence-transformers {x}",
            f"{arguments.passages / median(rounds, 'seconds'):.0f}",
            f"{cosines[x]:.4f}",
            *(speed_ratio(rounds, results[peer], "seconds") for peer in ("torch", rival)),
        ]
        for x, rounds in results.items()
    ]
    return print_table(["Library", "Passages/s", "Lowest cosine", "Against torch", f"Against {rival}"], rows)


def print_memory(jobs: dict[str, dict[str, object]], count: int, folder: Path) -> None:
    """The peak of `infermux embed`, once the model is converted."""

    def peak(job: dict[str, object], size: int) -> str:
        (folder / "in.txt").write_text("\n".join(passages(size)), encoding="utf-8")
        megabytes = peak_megabytes("embed", folder / "in.txt", "--truncate", output=folder / "out.npy", **job)
        return f"{megabytes:.0f}"

    rows = [[name, *[peak(job, size) for size in (1, count, 10 * count)][1:]] for name, job in jobs.items()]
    print_table(["Peak memory, MB", f"{count:,} passages", f"{10 * count:,} passages"], rows)


if __name__ == "__main__":
    main()
