import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from infermux.cli.flags import StatsFlag, with_pipeline_settings
from infermux.cli.terminal import note, open_pipeline, utf8_text
from infermux.contract.fields import parse
from infermux.contract.files import require_output_file
from infermux.loading.config import Config
from infermux.pipelines.speech.speaker import MAX_CHARACTERS, Speaker, SpeechOptions
from infermux.pipelines.speech.speech import format_of


@with_pipeline_settings("speaker", SpeechOptions)
def speak(
    text: Annotated[str, typer.Argument(help="What to say; - reads standard input.")],
    *,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .wav, .flac, .mp3, .ogg or .opus file; - prints WAV."),
    ],
    config: Config,
    request: dict[str, Any],
    stats: StatsFlag = False,
) -> None:
    """Speak text into an audio file."""
    parse(SpeechOptions, request, "flags")
    format_of(output)
    require_output_file(output)
    text = utf8_text(sys.stdin.read(MAX_CHARACTERS + 2) if text == "-" else text)
    with open_pipeline(config, Speaker) as speaker:
        speech = speaker.speak(text, **request)
    if output == Path("-"):
        sys.stdout.buffer.write(speech.encode())
    else:
        speech.save(output)
    if stats:
        metrics = speech.metrics
        note(
            f"{speaker.backend} on {speaker.device}: loaded in {metrics.load_time:.0f} ms, "
            f"first sentence after {metrics.ttft.mean:.0f} ms, {metrics.num_generated_samples} samples "
            f"({speech.duration:.1f} s) in {metrics.generate_duration.mean:.0f} ms, "
            f"real-time factor {metrics.real_time_factor:.3f}"
        )
