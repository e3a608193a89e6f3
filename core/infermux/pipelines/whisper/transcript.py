"""What was said and when, and that as JSON and as subtitles. Times are seconds from the recording's start."""

import html
from collections.abc import Iterator
from typing import Any

import attrs

from infermux.pipelines.whisper.metrics import WhisperPerfMetrics


@attrs.frozen(kw_only=True)
class Word:
    """A word, with its times in seconds from the start of the recording."""

    start: float
    end: float
    text: str


@attrs.frozen(kw_only=True)
class Segment:
    """A phrase, as the model divided them."""

    start: float
    end: float
    text: str
    #: With its timestamp tokens, which count from the start of their window.
    token_ids: list[int]
    #: The rest is of its window: the language, and the start in Whisper's frames of 10 ms.
    language: str | None = None
    seek: int = 0
    avg_logprob: float = attrs.field(default=0.0, eq=False)
    no_speech_prob: float = attrs.field(default=0.0, eq=False)
    #: How well the text compresses. Over 2.4, the model was probably repeating itself.
    compression_ratio: float = 1.0


@attrs.frozen(kw_only=True)
class Transcript:
    """What was said in a recording, and when."""

    text: str
    #: The language's code, as given or as detected in the first speech. `None` if there was none.
    language: str | None
    duration: float
    segments: list[Segment]
    #: Empty unless `word_timestamps` was set.
    words: list[Word]
    metrics: WhisperPerfMetrics = attrs.field(eq=False, repr=False)

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain JSON values."""
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "metrics")
        return fields | {"metrics": self.metrics.to_dict()}

    def to_srt(self) -> str:
        # SubRip has no escapes, and its readers take any line with an arrow for a cue's times.
        cues = ((times, text.replace("-->", "->")) for times, text in self._cues(","))
        return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))

    def to_vtt(self) -> str:
        cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues("."))
        return "WEBVTT\n\n" + "".join(cues)

    def _cues(self, point: str) -> Iterator[tuple[str, str]]:
        for segment in self.segments:
            times = f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"
            yield times, " ".join(segment.text.split())  # An empty line would end the cue.


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
