"""What a transcription cost."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import attrs

from infermux.contract.metrics import GenerationMetrics, MeanStd, RawMetrics
from infermux.pipelines.base import real_time_factor

Activity = Literal["runtime", "features", "words", "tokenizing", "detokenizing", "caller"]


@attrs.define(kw_only=True)
class RawWhisperMetrics(RawMetrics):
    """The samples behind `WhisperPerfMetrics`. Its own lists have one a call."""

    features_extraction_durations: list[float] = attrs.Factory(list)
    #: Only from calls that asked for word times.
    word_level_timestamps_processing_durations: list[float] = attrs.Factory(list)
    #: The recordings' lengths.
    audio_durations: list[float] = attrs.Factory(list)


@attrs.define(kw_only=True)
class WhisperPerfMetrics(GenerationMetrics):
    """The `PerfMetrics` of transcription. A window's first step includes its features and the encoder."""

    raw: RawWhisperMetrics = attrs.field(factory=RawWhisperMetrics, repr=False)

    @property
    def features_extraction_duration(self) -> MeanStd:
        """Reading and resampling a recording, and computing its spectrogram."""
        return MeanStd.of(self.raw.features_extraction_durations)

    @property
    def word_level_timestamps_processing_duration(self) -> MeanStd:
        """Aligning a recording's words."""
        return MeanStd.of(self.raw.word_level_timestamps_processing_durations)

    @property
    def real_time_factor(self) -> float:
        """Computing time over audio time, of all calls together."""
        return real_time_factor(self.raw.generate_durations, self.raw.audio_durations)


class Stopwatch:
    """Times one call, without what its caller's streamer takes."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._spent: defaultdict[Activity, float] = defaultdict(float)
        self._steps: list[tuple[float, float, int]] = []
        self._last_step = (0.0, 0.0)

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._spent[activity] += (time.perf_counter() - started) * 1000

    def count_token(self) -> None:
        (wall, runtime), self._last_step = self._last_step, (self._elapsed(), self._spent["runtime"])
        self._steps.append((self._last_step[0] - wall, self._last_step[1] - runtime, 1))

    def metrics(self, load_time: float, input_tokens: int, audio_seconds: float) -> WhisperPerfMetrics:
        spent = self._spent
        metrics = WhisperPerfMetrics.of_call(self._steps, load_time=load_time, num_input_tokens=input_tokens)
        metrics.raw = attrs.evolve(
            metrics.raw,
            generate_durations=[self._elapsed()],
            inference_durations=[spent["runtime"]],
            tokenization_durations=[spent["tokenizing"]],
            detokenization_durations=[spent["detokenizing"]],
            features_extraction_durations=[spent["features"]],
            word_level_timestamps_processing_durations=[spent["words"]] if "words" in spent else [],
            audio_durations=[audio_seconds * 1000],
        )
        return metrics

    def _elapsed(self) -> float:
        return (time.perf_counter() - self._started) * 1000 - self._spent["caller"]
