"""The noise that a UNet was trained on, and which of its timesteps a run visits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_KARRAS_RHO = 7


class NoiseLevels:
    """A level is the noise's deviation over the signal's. `config` is the scheduler's."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.count = int(config.get("num_train_timesteps", 1000))
        power = 2 if config.get("beta_schedule") == "scaled_linear" else 1
        first, last = config.get("beta_start", 0.0001), config.get("beta_end", 0.02)
        betas = np.linspace(first ** (1 / power), last ** (1 / power), self.count) ** power
        self._sigmas = np.sqrt(1 / np.cumprod(1 - betas) - 1)

    def at(self, timestep: float) -> float:
        """Between timesteps it is interpolated, and beyond them it is the nearest."""
        return float(np.interp(timestep, np.arange(self.count), self._sigmas))

    def timesteps(self, spacing: str, steps: int) -> NDArray[np.float64]:
        """From the noisiest down."""
        if spacing == "linspace":
            return np.linspace(0, self.count - 1, steps)[::-1]
        if spacing == "leading":  # diffusers' pipelines set steps_offset to 1, whatever the config says.
            return np.arange(steps, dtype=np.float64)[::-1] * (self.count // steps) + 1
        return np.arange(self.count, 0, -self.count / steps)[:steps].round() - 1

    def karras(self, noisiest: float, cleanest: float, steps: int) -> tuple[list[float], list[float]]:
        """The timesteps and the levels that Karras et al. put between two timesteps."""
        ends = self.at(noisiest) ** (1 / _KARRAS_RHO), self.at(cleanest) ** (1 / _KARRAS_RHO)
        sigmas = np.linspace(*ends, steps) ** _KARRAS_RHO
        timesteps = np.interp(np.log(sigmas), np.log(self._sigmas), np.arange(self.count))
        return timesteps.tolist(), sigmas.tolist()
