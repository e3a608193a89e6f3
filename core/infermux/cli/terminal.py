"""What several commands read from and show on the terminal."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import rich.console
import rich.filesize
import rich.progress

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import InputError
from infermux.contract.protocols import Engine, Progress
from infermux.contract.results import Response
from infermux.loading.config import Config
from infermux.loading.load import load_engine
from infermux.loading.pipelines import load_pipeline
from infermux.loading.registry import Registry

T = TypeVar("T")
_MOST_CHARACTERS = 1 << 24


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal, and a line a stage in a log."""
    console = rich.console.Console(stderr=True)
    name = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (name, *rich.progress.Progress.get_default_columns()[1:])
    bar = rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("load", total=None)
    current = ""

    def report(stage: str, done: int, total: int) -> None:
        nonlocal current
        if stage != current:
            current = stage
            bar.reset(task, description=stage)
            if not console.is_terminal:
                note(f"{stage} ...")
        bar.update(task, completed=done, total=total or None)

    if not console.is_terminal:
        yield report
        return
    with bar:
        yield report


def open_engine(config: Config) -> Engine:
    with progress_display() as progress:
        return load_engine(config, Registry.installed(), progress)


def open_pipeline(config: Config, create: Callable[[LoadRequest], T]) -> T:
    with progress_display() as progress:
        return load_pipeline(config, Registry.installed(), create, progress)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def size(count: int) -> str:
    return rich.filesize.decimal(count)


def print_stats(engine: Engine, response: Response) -> None:
    info, metrics = engine.info, response.metrics
    speed = "" if math.isnan(metrics.throughput.mean) else f", {metrics.throughput.mean:.1f} tokens/s"
    note(
        f"{info.backend} on {info.device}, {info.weights}, {info.threads} threads: "
        f"loaded in {metrics.load_time:.0f} ms, {metrics.num_input_tokens} tokens in, "
        f"first token after {metrics.ttft.mean:.0f} ms, {metrics.num_generated_tokens} tokens out{speed}"
    )


def read_prompt(prompt: str) -> str:
    """`-` stands for standard input."""
    if prompt == "-":
        prompt = sys.stdin.read(_MOST_CHARACTERS + 1)
        if len(prompt) > _MOST_CHARACTERS:
            raise InputError(
                f"Standard input is over the {_MOST_CHARACTERS:,} characters that a prompt may be."
            )
        # So that `echo TEXT |` is the same as the argument TEXT.
        prompt = prompt.removesuffix("\n")
    if not (text := utf8_text(prompt)):
        raise InputError("The prompt is empty.")
    return text


def utf8_text(text: str) -> str:
    """An argument or standard input, where Python leaves the bytes that it could not read as surrogates."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8-sig")
    except UnicodeError:
        raise InputError("The input is not UTF-8 text. Save it as UTF-8.") from None
