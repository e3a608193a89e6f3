"""What a speaker said, and the files that hold it."""

import io
import os
from pathlib import Path

import attrs
import numpy as np

from infermux.contract.errors import ConfigError, InputError, reraised_as
from infermux.contract.fields import suggest
from infermux.contract.protocols import Floats
from infermux.media import require_library
from infermux.pipelines.speech.metrics import Text2SpeechPerfMetrics

#: libsndfile's container and codec for each.
_FORMATS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "pcm": ("RAW", "PCM_16"),
}
_OPUS_RATE = 48_000
# libvorbis takes stack in proportion to one write.
_SAMPLES_PER_WRITE = 1 << 15


@attrs.frozen(kw_only=True, eq=False)
class Speech:
    """Spoken text, as samples."""

    #: One channel, from -1 to 1.
    samples: Floats = attrs.field(repr=False)
    sample_rate: int
    text: str
    metrics: Text2SpeechPerfMetrics = attrs.field(repr=False)

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.samples) / self.sample_rate

    def encode(self, format: str = "wav", *, sample_rate: int | None = None) -> bytes:
        """A file's bytes: wav, flac, mp3, ogg, opus, or pcm (16 bits, little-endian, with no header)."""
        container, codec = _FORMATS[_known(format)]
        rate = sample_rate or (_OPUS_RATE if codec == "OPUS" else self.sample_rate)
        samples, file = self.samples, io.BytesIO()
        with reraised_as(InputError, f"Cannot write {format} at {rate} Hz"):
            if rate != self.sample_rate:
                samples = require_library("soxr").resample(samples, self.sample_rate, rate)
            order = "LITTLE" if container == "RAW" else None
            with require_library("soundfile").SoundFile(file, "w", rate, 1, codec, order, container) as sound:
                for start in range(0, len(samples), _SAMPLES_PER_WRITE):
                    sound.write(np.clip(samples[start : start + _SAMPLES_PER_WRITE], -1, 1))
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format that the name ends with; WAV if it has no ending."""
        content = self.encode(format_of(path))
        with reraised_as(InputError, f"Cannot write {path}"):
            Path(path).write_bytes(content)


def format_of(path: str | os.PathLike[str]) -> str:
    return _known(Path(path).suffix.removeprefix(".") or "wav")


def _known(format: str) -> str:
    if format.lower() not in _FORMATS:
        raise ConfigError(f"Speech cannot be written as '{format}'. {suggest(format.lower(), _FORMATS)}")
    return format.lower()
