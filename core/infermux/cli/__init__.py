"""The `infermux` command. Results go to standard output, and everything else to standard error."""

import importlib.metadata
import io
import os
import sys
from typing import Annotated

import typer

from infermux.cli import (
    backends,
    batch,
    bench,
    cache,
    chat,
    compare,
    conformance,
    convert,
    doctor,
    models,
    paint,
    run,
    serve,
    speak,
    transcribe,
)
from infermux.cli.embedding import commands as embedding
from infermux.cli.terminal import harmless
from infermux.contract.errors import InfermuxError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for command in (
    run.run,
    chat.chat,
    batch.batch,
    transcribe.transcribe,
    speak.speak,
    paint.paint,
    embedding.embed,
    embedding.rerank,
    serve.serve,
    models.pull,
    models.rm,
    backends.backends,
    doctor.doctor,
    convert.convert,
    bench.bench,
    compare.compare,
    conformance.conformance,
):
    app.command()(command)
app.command("list")(models.list_models)
app.add_typer(cache.app, name="cache")


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run generative models locally through one API on any inference runtime."""
    if version:
        print(f"infermux {importlib.metadata.version('infermux')}")
        raise typer.Exit


def main() -> None:
    # UTF-8, whatever the locale.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        try:
            app(prog_name="infermux")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except InfermuxError as error:
        sys.exit(harmless(f"error: {error}", sys.stderr))
    except MemoryError:
        sys.exit("error: There is not enough memory. Close other programs, or choose a smaller model.")
    except OSError as error:  # Chiefly from standard output, which Python would try to flush once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {error}")
