"""Where a window has sound, tick by tick, so that words and speech can be told from pauses."""

import numpy as np
from numpy.typing import NDArray

from infermux.contract.protocols import Floats
from infermux.pipelines.whisper.config import TICK

# Powers: sound is within 35 dB of the loudest moment, and 6 dB over the background.
_BELOW_PEAK, _OVER_BACKGROUND = 10**-3.5, 4
# No gap inside a word lasts half a second.
_PAUSE_TICKS = 25


def sounding_ticks(samples: Floats) -> NDArray[np.bool_]:
    power = samples[: len(samples) - len(samples) % TICK].reshape(-1, TICK).var(axis=1)
    sounding: NDArray[np.bool_] = power > max(
        _BELOW_PEAK * power.max(), _OVER_BACKGROUND * np.percentile(power, 10)
    )
    return sounding


def without_pauses(start: int, end: int, sounding: NDArray[np.bool_]) -> tuple[int, int]:
    """The longest stretch of sound in these ticks. Alignment gives each pause to a word beside it."""
    heard = start + np.flatnonzero(sounding[start:end])
    if not len(heard):
        return start, min(end, start + _PAUSE_TICKS)
    stretch = max(_stretches(heard), key=len)
    first, stop = int(stretch[0]), int(stretch[-1]) + 1
    # A short gap at either end stays, as in transformers.
    keeps_start = first == heard[0] and first - start < _PAUSE_TICKS
    keeps_end = stop > heard[-1] and end - stop < _PAUSE_TICKS
    return start if keeps_start else first, end if keeps_end else stop


def next_sound(start: int, sounding: NDArray[np.bool_]) -> int:
    """Just before the first sound from `start` on that is more than the tail of what came before."""
    stretches = _stretches(start + np.flatnonzero(sounding[start:]))
    first = next((int(s[0]) for s in stretches if len(s) and s[-1] > start + _PAUSE_TICKS), start)
    return max(start, first - _PAUSE_TICKS // 2)


def _stretches(ticks: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(ticks, np.flatnonzero(np.diff(ticks) > _PAUSE_TICKS) + 1)
