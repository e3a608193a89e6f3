"""Timings of speech."""

import math

import attrs

from infermux.contract.metrics import GenerationMetrics, RawMetrics


@attrs.define(kw_only=True)
class RawSpeechMetrics(RawMetrics):
    #: One sample a call: how long its speech lasts.
    audio_durations: list[float] = attrs.Factory(list)


@attrs.define(kw_only=True)
class Text2SpeechPerfMetrics(GenerationMetrics):
    """A step is a sentence and a token is a phoneme, so `ttft` is the wait for the first sound."""

    num_generated_samples: int = 0
    raw: RawSpeechMetrics = attrs.field(factory=RawSpeechMetrics, repr=False)

    @property
    def real_time_factor(self) -> float:
        """Computing time over audio time."""
        audio = math.fsum(self.raw.audio_durations)
        return math.fsum(self.raw.generate_durations) / audio if audio else math.nan
