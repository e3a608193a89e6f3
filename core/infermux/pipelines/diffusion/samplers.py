"""The schedulers' arithmetic, which follows diffusers'.

A UNet's latents are kept as it takes them: `(clean + sigma * noise) / sqrt(1 + sigma²)`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.pipelines.diffusion.noise_levels import NoiseLevels

#: `[1, channels, height, width]`, in float32.
Latents = NDArray[Any]
#: The denoiser's output for latents at a timestep.
Predict = Callable[[Latents, float], Latents]
Noise = Callable[[], Latents]

# The weights of the latest outputs, newest first.
_ADAMS_BASHFORTH = {2: (3, -1), 3: (23, -16, 5), 4: (55, -59, 37, -9)}


class Sampler(ABC):
    """One run: the last `steps - skipped` of `steps` steps."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any], steps: int, skipped: int) -> None: ...

    @abstractmethod
    def start(self, noise: Latents, clean: Latents | None) -> Latents:
        """The first latents, from noise alone or from an image's."""

    @abstractmethod
    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        """The latents after each step."""


class FlowEuler(Sampler):
    """SD3's straight path, `(1 - sigma) * clean + sigma * noise`, whose model predicts the slope."""

    def __init__(self, config: Mapping[str, Any], steps: int, skipped: int) -> None:
        self._count, shift = config.get("num_train_timesteps", 1000), config.get("shift", 1.0)

        def shifted(sigma: float) -> float:
            return float(shift * sigma / (1 + (shift - 1) * sigma))

        self._sigmas = [*map(shifted, np.linspace(1, shifted(1 / self._count), steps)), 0][skipped:]

    def start(self, noise: Latents, clean: Latents | None) -> Latents:
        return noise if clean is None else (1 - self._sigmas[0]) * clean + self._sigmas[0] * noise

    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        for sigma, target in pairwise(self._sigmas):
            yield (latents := latents + (target - sigma) * predict(latents, sigma * self._count))


class _UNetSampler(Sampler):
    default_spacing = "linspace"

    def __init__(self, config: Mapping[str, Any], steps: int, skipped: int) -> None:
        self._config = config
        self._levels = NoiseLevels(config)
        self._spacing = config.get("timestep_spacing", self.default_spacing)
        #: Each step's timestep, with the levels that it goes from and to.
        self._path = self._plan(steps)[skipped:]

    @abstractmethod
    def _plan(self, steps: int) -> list[tuple[float, float, float]]: ...

    def start(self, noise: Latents, clean: Latents | None) -> Latents:
        sigma = self._path[0][1]
        return noise if clean is None else (clean + sigma * noise) / math.hypot(1, sigma)

    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        for timestep, sigma, target in self._path:
            yield (latents := self._step(latents, predict(latents, timestep), sigma, target))

    def _clean(self, latents: Latents, output: Latents, sigma: float) -> Latents:
        """What the denoiser's `output` says is under the noise."""
        if self._config.get("prediction_type") == "v_prediction":
            return (latents - sigma * output) / math.hypot(1, sigma)
        return latents * math.hypot(1, sigma) - sigma * output

    def _step(self, latents: Latents, output: Latents, sigma: float, target: float) -> Latents:
        return _towards(self._clean(latents, output, sigma), latents, sigma, target)

    def _ending(self, timesteps: list[float], sigmas: list[float]) -> list[tuple[float, float, float]]:
        last = self._levels.at(0) if self._config.get("final_sigmas_type") == "sigma_min" else 0
        return list(zip(timesteps, sigmas, [*sigmas[1:], last], strict=True))


class Ddim(_UNetSampler):
    default_spacing = "leading"
    ends_clean_by_default = True

    def _plan(self, steps: int) -> list[tuple[float, float, float]]:
        self._stride = self._levels.count // steps
        timesteps = self._levels.timesteps(self._spacing, steps).round().tolist()
        return [(time, self._levels.at(time), self._level(time - self._stride)) for time in timesteps]

    def _level(self, timestep: float) -> float:
        ends_clean = self._config.get("set_alpha_to_one", self.ends_clean_by_default)
        return 0 if timestep < 0 and ends_clean else self._levels.at(timestep)


class Pndm(Ddim):
    """The linear multistep form. Its first step calls the denoiser twice."""

    ends_clean_by_default = False

    def _plan(self, steps: int) -> list[tuple[float, float, float]]:
        path = super()._plan(steps)
        return path[:2] + path[1:]

    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        (timestep, sigma, target), *rest = self._path
        outputs = [predict(latents, timestep)]
        trial = self._step(latents, outputs[0], sigma, target)
        if not rest:
            yield trial
            return
        timestep, target, _ = rest[0]
        mean = (outputs[0] + predict(trial, timestep)) / 2
        yield (latents := self._step(latents, mean, self._level(timestep + self._stride), target))
        for timestep, sigma, target in rest[1:]:
            outputs = [predict(latents, timestep), *outputs[:3]]
            weights = np.array(_ADAMS_BASHFORTH[len(outputs)], np.float32)
            output = np.tensordot(weights / weights.sum(), outputs, axes=1)
            yield (latents := self._step(latents, output, sigma, target))


class Euler(_UNetSampler):
    def _plan(self, steps: int) -> list[tuple[float, float, float]]:
        timesteps = self._levels.timesteps(self._spacing, steps).tolist()
        if self._config.get("use_karras_sigmas"):
            return self._ending(*self._levels.karras(timesteps[0], timesteps[-1], steps))
        return self._ending(timesteps, [*map(self._levels.at, timesteps)])

    def start(self, noise: Latents, clean: Latents | None) -> Latents:
        if clean is None and self._spacing != "leading":
            clean = np.zeros_like(noise)
        return super().start(noise, clean)


class EulerAncestral(Euler):
    """Each step goes too far, and adds fresh noise."""

    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        for timestep, sigma, target in self._path:
            kept = target**2 / sigma
            fresh = math.sqrt(max(0, target**2 - kept**2))
            overshot = self._step(latents, predict(latents, timestep), sigma, kept) * math.hypot(1, kept)
            yield (latents := (overshot + fresh * noise()) / math.hypot(1, target))


class DpmSolver(_UNetSampler):
    """DPM-Solver++ (2M)."""

    def _plan(self, steps: int) -> list[tuple[float, float, float]]:
        config, levels = self._config, self._levels
        short = config.get("lower_order_final", True) and steps < 15
        self._ends_in_first_order = short or config.get("euler_at_final")
        if config.get("use_karras_sigmas"):
            timesteps, sigmas = levels.karras(levels.count - 1, 0, steps)
            return self._ending([*map(round, timesteps)], sigmas)
        spaced = levels.timesteps(self._spacing, steps if self._spacing == "trailing" else steps + 1)
        timesteps = spaced[:steps].round().tolist()
        return self._ending(timesteps, [*map(levels.at, timesteps)])

    def run(self, latents: Latents, predict: Predict, noise: Noise) -> Iterator[Latents]:
        previous: tuple[Latents, float] | None = None
        for number, (timestep, sigma, target) in enumerate(self._path, 1):
            aim = clean = self._clean(latents, predict(latents, timestep), sigma)
            if previous and target and not (number == len(self._path) and self._ends_in_first_order):
                ratio = math.log(sigma / target) / math.log(previous[1] / sigma)
                aim = clean + (clean - previous[0]) * (ratio / 2)
            previous = clean, sigma
            yield (latents := _towards(aim, latents, sigma, target))


def _towards(clean: Latents, latents: Latents, sigma: float, target: float) -> Latents:
    """Euler's step from the level `sigma` to `target`."""
    noise = (latents * math.hypot(1, sigma) - clean) / sigma
    return (clean + target * noise) / math.hypot(1, target)
