"""Timings of speech."""

import attrs

from infermux.contract.metrics import GenerationMetrics, RawMetrics
from infermux.pipelines.base import real_time_factor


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
        return real_time_factor(self.raw.generate_durations, self.raw.audio_durations)
