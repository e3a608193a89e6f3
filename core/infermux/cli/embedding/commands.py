import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO, TypeVar

import numpy as np
import typer

from infermux.cli.embedding.records import Format, Record, Records, open_records
from infermux.cli.flags import JsonFlag, StatsFlag, with_pipeline_settings
from infermux.cli.terminal import note, open_pipeline, progress_display, show, utf8_text
from infermux.contract.errors import InputError, reraised_as
from infermux.contract.files import require_output_file
from infermux.loading.config import Config
from infermux.pipelines.embedding import Embedder, Embeddings, Ranking, Reranker
from infermux.pipelines.embedding.base import EncoderPipeline, OnProgress
from infermux.pipelines.embedding.errors import BadTextError, TextOverflowError

R = TypeVar("R", Embeddings, Ranking)
_STANDARD = Path("-")

_Source = Annotated[
    Path, typer.Argument(metavar="[FILE]", help="One text a line, or JSON Lines. Default: standard input.")
]
_FormatFlag = Annotated[
    Format | None, typer.Option("--format", "-f", help="Of the input. Default: by its extension or start.")
]
_FieldFlag = Annotated[str, typer.Option(help="The field of each JSON object that holds its text.")]
_PromptFlag = Annotated[str | None, typer.Option(help="One of the model's own prefixes, such as query.")]
_TruncateFlag = Annotated[bool, typer.Option("--truncate", help="Cut a text that is past the window.")]


@with_pipeline_settings("embedder")
def embed(
    source: _Source = _STANDARD,
    *,
    config: Config,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .npy or .jsonl file. Default: print JSON Lines.")
    ] = _STANDARD,
    format: _FormatFlag = None,
    field: _FieldFlag = "text",
    prompt: _PromptFlag = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep only so many values.")] = None,
    truncate: _TruncateFlag = False,
    stats: StatsFlag = False,
) -> None:
    """Turn each line into a vector."""
    is_array = output.suffix.lower() == ".npy"
    with (
        _replacing(output, source) as file,
        open_records(source, format, field) as records,
        open_pipeline(config, Embedder) as embedder,
    ):

        def work(texts: list[str], report: OnProgress) -> Embeddings:
            return embedder.embed(
                texts, prompt=prompt, dimensions=dimensions, truncate=truncate, on_progress=report
            )

        for first, run, result in _in_runs(records, embedder, work, "embed", stats):
            if is_array and not first:
                shape = (records.count, result.vectors.shape[1])
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": shape}
                )
            for index, (record, vector) in enumerate(zip(run, result.vectors, strict=True), first):
                if is_array:
                    file.write(vector.astype("<f4").tobytes())
                else:
                    file.write(_json_line({"index": index} | record.fields | {"embedding": vector.tolist()}))


@with_pipeline_settings("reranker")
def rerank(
    query: Annotated[str, typer.Argument(help="What the documents should answer.")],
    source: _Source = _STANDARD,
    *,
    config: Config,
    top_n: Annotated[int | None, typer.Option(min=1, help="Print only so many.")] = None,
    format: _FormatFlag = None,
    field: _FieldFlag = "text",
    prompt: _PromptFlag = None,
    truncate: _TruncateFlag = False,
    as_json: JsonFlag = False,
    stats: StatsFlag = False,
) -> None:
    """Sort lines by how well they answer a query, and print each with its score."""
    query, best = utf8_text(query), list[tuple[float, int, Record]]()
    with open_records(source, format, field) as records, open_pipeline(config, Reranker) as reranker:

        def work(texts: list[str], report: OnProgress) -> Ranking:
            return reranker.rank(query, texts, prompt=prompt, truncate=truncate, on_progress=report)

        for first, run, ranking in _in_runs(records, reranker, work, "rerank", stats):
            best += [(float(ranking.scores[index]), first + index, run[index]) for index in ranking.order]
            best = sorted(best, key=lambda entry: -entry[0])[:top_n]
    if as_json:
        results = [
            {"index": index, "relevance_score": score, "document": record.fields}
            for score, index, record in best
        ]
        where = {"backend": reranker.backend, "device": reranker.device}
        show(_json_line({"results": results} | where).decode(), end="")
        return
    for score, _, record in best:
        show(f"{score:.4f}\t" + re.sub(r"[\r\n]+", " ", record.text))


def _in_runs(
    records: Records,
    model: EncoderPipeline,
    work: Callable[[list[str], OnProgress], R],
    stage: str,
    stats: bool,
) -> Iterator[tuple[int, list[Record], R]]:
    """The index of each run's first record, the run, and its result."""
    first = tokens = truncated = 0
    milliseconds = 0.0
    with progress_display() as progress:

        def report(done: int, _: int) -> None:
            progress(stage, first + done, records.count)

        for run in records.runs():
            try:
                result = work([record.text for record in run], report)
            except (BadTextError, TextOverflowError) as error:
                problem = error.problem.replace("set truncate", "add --truncate")
                raise records.fault(run[error.index].line, problem) from None
            yield first, run, result
            first, tokens = first + len(run), tokens + result.metrics.num_input_tokens
            truncated += result.metrics.num_truncated_texts
            milliseconds += result.metrics.generate_duration.mean
    if truncated:
        note(f"{truncated:,} of {first:,} texts were cut to the model's {model.max_tokens:,} tokens.")
    if stats:
        note(
            f"{model.backend} on {model.device}, {model.weights}: "
            f"loaded in {result.metrics.load_time:.0f} ms, {first} texts of {tokens} tokens "
            f"in {milliseconds:.0f} ms, {1000 * first / milliseconds:.1f} texts/s"
        )


@contextmanager
def _replacing(output: Path, source: Path) -> Iterator[BinaryIO]:
    """A file gets its name only when it is whole, so a failure leaves any earlier one as it was."""
    if output == _STANDARD:
        yield sys.stdout.buffer
        return
    if output.suffix.lower() not in (".npy", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell the format of {output}. Name a .npy or a .jsonl file.")
    require_output_file(output)
    if output.exists() and source.exists() and output.samefile(source):
        raise InputError(f"Writing {output} would destroy the input. Name another file.")
    output = output.resolve()
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        with reraised_as(InputError, f"Cannot write {output}"):
            file = partial.open("wb")
        with file:
            yield file
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def _json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
