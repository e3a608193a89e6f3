"""What several commands read from and show on the terminal."""

import importlib.util
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO, TypeVar

import rich.console
import rich.filesize
import rich.progress

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import InputError, UnsupportedFeatureError
from infermux.contract.protocols import Engine, Progress
from infermux.contract.results import Response
from infermux.loading.config import Config
from infermux.loading.load import load_engine
from infermux.loading.pipelines import load_pipeline
from infermux.loading.registry import Registry

T = TypeVar("T")
_SERVER_LIBRARIES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal. In a log, a line for each stage, and for each tenth of a slow one."""
    console = rich.console.Console(stderr=True)
    if not console.is_terminal:
        yield ProgressLog()
        return
    name = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (name, *rich.progress.Progress.get_default_columns()[1:])
    with rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("load", total=None)

        def report(stage: str, done: int, total: int) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage)
            bar.update(task, completed=done, total=total or None)

        yield report


class ProgressLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage, self._percent, self._time = "", 0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now, percent = self._clock(), 100 * done // total if total else 0
        gain, pause = percent - self._percent, now - self._time
        if stage != self._stage:
            note(f"{stage} ...")
        elif (gain >= 10 and pause >= 1) or (gain > 0 and pause >= 10):
            note(f"{stage} {percent}%")
        else:
            return
        self._stage, self._percent, self._time = stage, percent, now


def open_engine(config: Config) -> Engine:
    with progress_display() as progress:
        return load_engine(config, Registry.installed(), progress)


def open_pipeline(config: Config, create: Callable[[LoadRequest], T]) -> T:
    with progress_display() as progress:
        return load_pipeline(config, Registry.installed(), create, progress)


def require_server(user: str) -> None:
    if missing := [name for name in _SERVER_LIBRARIES if importlib.util.find_spec(name) is None]:
        raise UnsupportedFeatureError(
            f"{user} needs {missing[0]}. Install the serve extra, or run: "
            "pip install fastapi prometheus-client python-multipart uvicorn"
        )


def show(text: str, end: str = "\n", file: TextIO | None = None) -> None:
    """Print text that may come from a model."""
    print(harmless(text, file or sys.stdout), end=end, file=file, flush=True)


def note(text: str) -> None:
    show(text, file=sys.stderr)


def harmless(text: str, file: TextIO | None) -> str:
    """A terminal obeys control characters, so it gets them spelt out, as JSON would. A pipe gets the text."""
    if file is None or not file.isatty():
        return text
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """In plain columns that are never cut short, for people and for `awk`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(map(str.ljust, row, widths)).rstrip())


def size(count: int) -> str:
    return rich.filesize.decimal(count)


def print_stats(engine: Engine, response: Response, load_seconds: float) -> None:
    """`load_seconds` is the whole wait, with any downloading, converting and compiling."""
    info, metrics = engine.info, response.metrics
    speed = "" if math.isnan(metrics.throughput.mean) else f", {metrics.throughput.mean:.1f} tokens/s"
    note(
        f"{info.backend} on {info.device}, {info.weights}, {info.threads} threads: "
        f"loaded in {load_seconds * 1000:.0f} ms, {metrics.num_input_tokens} tokens in, "
        f"first token after {metrics.ttft.mean:.0f} ms, {metrics.num_generated_tokens} tokens out{speed}"
    )


def utf8_text(text: str) -> str:
    """An argument or standard input, where Python leaves the bytes that it could not read as surrogates."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8-sig")
    except UnicodeError:
        raise InputError("The input is not UTF-8 text. Save it as UTF-8.") from None
