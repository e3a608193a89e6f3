"""Times contenders in turns, each in a process of its own, and compares them round by round.

A machine's speed drifts by more than the differences of interest, so only interleaved ratios count.
"""

import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

#: Runs once, and gives named figures.
Trial = Callable[[], Mapping[str, float]]
Rounds = list[Mapping[str, float]]

COMPARISON_COLUMNS = ("Tokens/s", "First token, ms", "Decoding ratio", "First-token ratio")
_WARM_UP_ROUNDS = 2
# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.25
_trials: list[Trial] = []


def interleave(contenders: Mapping[str, Callable[[], Trial]], rounds: int) -> dict[str, Rounds]:
    """Each contender is a picklable function that sets up its trial."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # The peers' telemetry.
    results: dict[str, Rounds] = {name: [] for name in contenders}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for name, set_up in contenders.items():
            pools[name].submit(_set_up, set_up).result()
        for number in range(-_WARM_UP_ROUNDS, rounds):
            for name in list(contenders)[:: 1 if number % 2 else -1]:
                time.sleep(_PAUSE_SECONDS)
                figures = pools[name].submit(_run).result()
                if number >= 0:
                    results[name].append(figures)
    return results


def median(rounds: Rounds, figure: str) -> float:
    return statistics.median(figures[figure] for figures in rounds)


def speed_ratio(ours: Rounds, theirs: Rounds, duration: str) -> str:
    """How many times as fast we were: the median over the rounds, and its quartiles."""
    ratios = [b[duration] / a[duration] for a, b in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


def comparison(results: Mapping[str, Rounds]) -> list[list[str]]:
    """A row of `COMPARISON_COLUMNS` for each contender, with the first one's speed against it."""
    first, *_ = results.values()
    rows = []
    for name, rounds in results.items():
        ratios = [
            "" if rounds is first else speed_ratio(first, rounds, figure) for figure in ("tpot", "ttft")
        ]
        rows.append([name, f"{1000 / median(rounds, 'tpot'):.1f}", f"{median(rounds, 'ttft'):.0f}", *ratios])
    return rows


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


def _set_up(set_up: Callable[[], Trial]) -> None:
    _trials.append(set_up())


def _run() -> Mapping[str, float]:
    return _trials[0]()
