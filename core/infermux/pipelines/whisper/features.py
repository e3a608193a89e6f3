"""Cuts a recording into windows, and turns each into Whisper's log-mel spectrogram."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from infermux.contract.protocols import Floats
from infermux.pipelines.whisper.config import SAMPLE_RATE, TICK

_FFT, _HOP = 400, TICK // 2
_SYLLABLE = SAMPLE_RATE // 10
# Powers of -78 dBFS, which is above 16-bit dither and below any speech, and of -40 dBFS.
_NEVER_AUDIBLE, _ALWAYS_AUDIBLE = 10**-7.8, 10**-4
# Between them, sound is what rises this far over the window's quietest moment. Hiss and hum do not.
_RISE = 1.5
# Whisper must begin its first segment within a second, so it would misplace speech after a longer silence.
_LONGEST_LEAD, _KEPT_LEAD = SAMPLE_RATE, SAMPLE_RATE // 5


class Windows:
    """Holds only the samples from `tick` on that one window needs."""

    def __init__(self, blocks: Iterator[Floats], ticks: int) -> None:
        self._blocks, self._size = blocks, ticks * TICK
        self._held: Floats = np.zeros(0, np.float32)
        self._samples_read = 0
        #: Where the window begins.
        self.tick = 0

    @property
    def seconds_read(self) -> float:
        return self._samples_read / SAMPLE_RATE

    def next_audible(self) -> Floats | None:
        """The next window that is not silent, in which Whisper would imagine words. `None` at the end."""
        while len(window := self._filled()) >= _SYLLABLE:
            lead = _silent_lead(window)
            if lead == len(window) < self._size:
                break
            if lead <= _LONGEST_LEAD:
                return window
            self.advance((lead - _KEPT_LEAD) // TICK)
        return None

    def advance(self, ticks: int) -> None:
        self._held = self._held[ticks * TICK :]
        self.tick += ticks

    def _filled(self) -> Floats:
        parts, count = [self._held], len(self._held)
        while count < self._size and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            count += len(block)
            self._samples_read += len(block)
        self._held = np.concatenate(parts)
        return self._held[: self._size]


def _silent_lead(samples: Floats) -> int:
    """The number of samples before the first sound."""
    frames = samples[: len(samples) - len(samples) % _SYLLABLE].reshape(-1, _SYLLABLE)
    audible = np.zeros(len(frames), bool)
    for signal in (frames, np.diff(frames)):  # The difference hears speech under a louder hum.
        power = signal.var(axis=1)
        audible |= power > np.clip(_RISE * power.min(), _NEVER_AUDIBLE, _ALWAYS_AUDIBLE)
    return int(audible.argmax()) * _SYLLABLE if audible.any() else len(samples)


def log_mel(samples: Floats, mels: int, ticks: int) -> Floats:
    """`[mels, 2 * ticks]`, with silence after the samples."""
    padded = np.pad(np.pad(samples, (0, ticks * TICK - len(samples))), _FFT // 2, mode="reflect")
    sounding = min(2 * ticks, (len(samples) + _FFT // 2) // _HOP + 1)
    frames = sliding_window_view(padded, _FFT)[::_HOP][:sounding]
    spectrum = np.fft.rfft(frames * np.hanning(_FFT + 1)[:-1].astype(np.float32))
    power = spectrum.real**2 + spectrum.imag**2
    energy = np.zeros((mels, 2 * ticks), np.float32)
    for row, (bins, weights) in zip(energy, _mel_filters(mels), strict=True):
        row[:sounding] = np.einsum("tb,b->t", power[:, bins], weights)
    logarithm = np.log10(np.maximum(energy, 1e-10))
    features: Floats = (np.maximum(logarithm, logarithm.max() - 8) + 4) / 4
    return features


@functools.cache
def _mel_filters(mels: int) -> list[tuple[slice, Floats]]:
    """Slaney's triangles of equal area, each over the few bins that it covers."""
    # The scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
    step = np.log(6.4) / 27
    scale = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp((scale - 15) * step))
    frequencies = np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE)
    filters = []
    for low, peak, high in sliding_window_view(edges, 3):
        bins = slice(*np.searchsorted(frequencies, [low, high]))
        weights = np.interp(frequencies[bins], [low, peak, high], [0, 2 / (high - low), 0])
        filters.append((bins, weights.astype(np.float32)))
    return filters
