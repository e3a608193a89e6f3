import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from infermux.cli.flags import JsonFlag, StatsFlag, with_pipeline_settings
from infermux.cli.terminal import note, open_pipeline, show, utf8_text
from infermux.contract.errors import ConfigError, InputError, reraised_as
from infermux.contract.files import require_output_file
from infermux.loading.config import Config
from infermux.media.audio import open_audio
from infermux.pipelines.whisper import Transcriber, Transcript, WhisperTextStreamer
from infermux.pipelines.whisper.config import SAMPLE_RATE


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"


class Task(StrEnum):
    TRANSCRIBE = "transcribe"
    TRANSLATE = "translate"


@with_pipeline_settings("transcriber")
def transcribe(
    file: Annotated[str, typer.Argument(help="An audio or video file; - reads standard input.")],
    *,
    config: Config,
    language: Annotated[str | None, typer.Option(help="A code such as de. Default: detected.")] = None,
    task: Annotated[Task, typer.Option(help="translate writes English.")] = Task.TRANSCRIBE,
    prompt: Annotated[str | None, typer.Option(help="Text that guides names and style.")] = None,
    word_timestamps: Annotated[bool, typer.Option("--word-timestamps", help="Time words, in JSON.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")] = None,
    format: Annotated[
        Format | None, typer.Option("--format", "-f", help="Default: by the output's extension, or text.")
    ] = None,
    as_json: JsonFlag = False,
    stats: StatsFlag = False,
) -> None:
    """Turn a recording into text or subtitles."""
    format = _choose_format(format, as_json, output)
    if word_timestamps and format != Format.JSON:
        raise ConfigError(f"The format {format} cannot show --word-timestamps. Add --json.")
    if output:
        _require_writable(output, Path(file))
    with _recording(file) as audio:
        with open_audio(audio, SAMPLE_RATE) as blocks:
            next(blocks)  # A bad file is refused before any model is fetched.
        started = time.perf_counter()
        with open_pipeline(config, Transcriber) as transcriber:
            load_seconds = time.perf_counter() - started
            live = format == Format.TEXT and not output
            streamer = (
                WhisperTextStreamer(
                    transcriber.tokenizer, callback_function=partial(show, end=""), on_finalize=print
                )
                if live
                else None
            )
            transcript = transcriber.transcribe(
                audio, language, task.value, word_timestamps, streamer, prompt=prompt and utf8_text(prompt)
            )
    if output:
        with reraised_as(InputError, f"Cannot write {output}"):
            output.write_text(_render(transcript, format, transcriber), encoding="utf-8")
    elif not live:
        show(_render(transcript, format, transcriber), end="")
    if stats:
        _print_stats(transcript, transcriber, load_seconds)


def _choose_format(given: Format | None, as_json: bool, output: Path | None) -> Format:
    if as_json and given not in (None, Format.JSON):
        raise ConfigError(f"--json contradicts --format {given}. Drop one of them.")
    if as_json:
        return Format.JSON
    return given or Format.__members__.get(output.suffix[1:].upper() if output else "", Format.TEXT)


def _require_writable(output: Path, recording: Path) -> None:
    """Now, and not after an hour's work."""
    require_output_file(output)
    with reraised_as(InputError, f"Cannot write {output}"):
        if output.exists() and recording.exists() and output.samefile(recording):
            raise InputError(f"Writing {output} would destroy the recording. Name another file.")


@contextmanager
def _recording(file: str) -> Iterator[str | BinaryIO]:
    if file != "-":
        yield file
        return
    with tempfile.TemporaryFile() as copy:  # A pipe cannot seek.
        with reraised_as(InputError, "Cannot copy standard input to a temporary file"):
            shutil.copyfileobj(sys.stdin.buffer, copy)
        yield copy


def _render(transcript: Transcript, format: Format, transcriber: Transcriber) -> str:
    if format == Format.JSON:
        where = {"backend": transcriber.backend, "device": transcriber.device}
        return json.dumps(transcript.to_dict() | where, ensure_ascii=False) + "\n"
    if format == Format.TEXT:
        return transcript.text + "\n"
    return transcript.to_srt() if format == Format.SRT else transcript.to_vtt()


def _print_stats(transcript: Transcript, transcriber: Transcriber, load_seconds: float) -> None:
    metrics = transcript.metrics
    note(
        f"{transcriber.backend} on {transcriber.device}: loaded in {load_seconds * 1000:.0f} ms, "
        f"{transcript.duration:.1f} s of audio in {metrics.generate_duration.mean:.0f} ms "
        f"(real-time factor {metrics.real_time_factor:.3f}), "
        f"features {metrics.features_extraction_duration.mean:.0f} ms, "
        f"{metrics.num_generated_tokens} tokens out"
    )
