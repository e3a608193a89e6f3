"""Times contenders in turns, each in a process of its own, and compares them round by round.

A machine's speed drifts by more than the differences of interest, so only interleaved ratios count.
"""

import argparse
import multiprocessing
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

#: Runs once, and gives named figures.
Trial = Callable[[], Mapping[str, float]]
Rounds = list[Mapping[str, float]]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ["onnxruntime", "openvino", "mlc"]
RATIO_COLUMNS = ("Request ratio", "Decoding ratio", "First-token ratio")
COMPARISON_COLUMNS = ("Tokens/s", "First token, ms", *RATIO_COLUMNS)
# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.25
_trials: list[Trial] = []

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # The peers' telemetry.


def common_flags(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=_at_least_two, default=rounds)
    return parser


def print_heading(arguments: argparse.Namespace) -> None:
    conditions = f"{arguments.threads} threads, median of {arguments.rounds} rounds (quartiles)"
    print(f"{arguments.model}, {processor()}, {conditions}\n")


def interleave(
    contenders: Mapping[str, Callable[[], Trial]], rounds: int, warm_ups: int = 2
) -> dict[str, Rounds]:
    """Each contender is a picklable function that sets up its trial."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for name, set_up in contenders.items():
            pools[name].submit(_set_up, set_up).result()
        trials = {name: partial(_run_in, pool) for name, pool in pools.items()}
        return alternate(trials, rounds, warm_ups)


def alternate(trials: Mapping[str, Trial], rounds: int, warm_ups: int = 1) -> dict[str, Rounds]:
    """Like `interleave`, for trials that can share this process."""
    results: dict[str, Rounds] = {name: [] for name in trials}
    for number in range(-warm_ups, rounds):
        for name in list(trials)[:: 1 if number % 2 else -1]:
            figures = trials[name]()
            if number >= 0:
                results[name].append(figures)
    return results


def median(rounds: Rounds, figure: str) -> float:
    return statistics.median(figures[figure] for figures in rounds)


def speed_ratio(ours: Rounds, theirs: Rounds, duration: str) -> str:
    """How many times as fast we were: the median over the rounds, and its quartiles."""
    by_round = [b[duration] / a[duration] for a, b in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(by_round, n=4, method="inclusive")
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


def comparison(results: Mapping[str, Rounds]) -> list[list[str]]:
    """A row of `COMPARISON_COLUMNS` for each contender, with the first one's speed against it."""
    first, *_ = results.values()
    return [
        [name, *speeds(rounds), *([""] * len(RATIO_COLUMNS) if rounds is first else ratios(first, rounds))]
        for name, rounds in results.items()
    ]


def speeds(rounds: Rounds) -> list[str]:
    """Tokens a second, and the first token's milliseconds."""
    return [f"{1000 / median(rounds, 'tpot'):.1f}", f"{median(rounds, 'ttft'):.0f}"]


def ratios(ours: Rounds, theirs: Rounds) -> list[str]:
    """The cells of `RATIO_COLUMNS`."""
    return [speed_ratio(ours, theirs, figure) for figure in ("total", "tpot", "ttft")]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"(?m)^(model name|cpu family)\s*: (.*)", info.read_text())) if info.exists() else {}
    )
    return (
        f"{fields['model name']}, family {fields['cpu family']}" if len(fields) == 2 else platform.processor()
    )


def own_peak_bytes() -> int:
    if sys.platform != "linux":
        return _peak_bytes(resource.RUSAGE_SELF)
    # `getrusage` would count what the parent held before the `exec`.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _set_up(set_up: Callable[[], Trial]) -> None:
    _trials.append(set_up())


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"quartiles need at least 2 rounds, not '{text}'")
    return int(text)


def _run_in(pool: ProcessPoolExecutor) -> Mapping[str, float]:
    time.sleep(_PAUSE_SECONDS)
    return pool.submit(_run).result()


def _run() -> Mapping[str, float]:
    figures = _trials[0]()
    return {"peak_bytes": max(own_peak_bytes(), _peak_bytes(resource.RUSAGE_CHILDREN)), **figures}


def _peak_bytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
