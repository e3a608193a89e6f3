"""From a prompt, and perhaps an image, to a picture."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import CancelledError, ConfigError, InputError, reraised_as
from infermux.contract.fields import parse
from infermux.contract.files import read_json
from infermux.contract.protocols import Floats
from infermux.media.images import ImageSource, read_picture
from infermux.pipelines.base import Pipeline, milliseconds_since
from infermux.pipelines.diffusion.autoencoder import Autoencoder
from infermux.pipelines.diffusion.denoisers import Transformer, UNet
from infermux.pipelines.diffusion.metrics import ImageGenerationPerfMetrics
from infermux.pipelines.diffusion.options import PaintOptions
from infermux.pipelines.diffusion.painting import Painting
from infermux.pipelines.diffusion.parts import Clocks, Parts
from infermux.pipelines.diffusion.samplers import Predict
from infermux.pipelines.diffusion.schedulers import make_sampler

MAX_PROMPT_CHARACTERS = 10_000
OnStep = Callable[[int, int], object]


class Painter(Pipeline):
    """A diffusion model on one backend. Calls from several threads take turns at each network."""

    def __init__(self, request: LoadRequest) -> None:
        started = time.perf_counter()
        super().__init__(request)
        self._parts = parts = Parts(request)
        self._scheduler = read_json(parts.folder / "scheduler" / "scheduler_config.json")
        with ExitStack() as on_failure:
            on_failure.callback(parts.close)
            self._denoiser = Transformer(parts) if "transformer" in parts else UNet(parts)
            self._vae = Autoencoder(parts)
            self._canvas = self._denoiser.canvas(self._vae.scale)
            on_failure.pop_all()
        self._load_time = milliseconds_since(started)

    def paint(
        self,
        prompt: str,
        negative_prompt: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        size: int | str | Sequence[int] | None = None,
        seed: int | None = None,
        image: "ImageSource | str | None" = None,
        strength: float | None = None,
        on_step: OnStep | None = None,
        *,
        scheduler: str | None = None,
        latents: ArrayLike | None = None,
    ) -> Painting:
        """Paint `prompt`, over `image` if there is one. `PaintOptions` describes the options.

        `size` is `(width, height)`, `"512x768"` or one side. `on_step(done, total)` follows each step, and
        cancels by returning `True`. `latents` replaces the seed's starting noise.
        """
        started = time.perf_counter()
        if size is not None and not isinstance(size, str):
            size = "x".join(map(str, size)) if isinstance(size, Sequence) else str(size)
        given = {"negative_prompt": negative_prompt, "steps": steps, "guidance": guidance, "size": size}
        given |= {"seed": seed, "strength": strength, "scheduler": scheduler}
        options = parse(PaintOptions, given, "paint")
        if image is None and strength is not None:
            raise ConfigError(
                "strength says how much of an image to repaint. Give an image, or leave it out."
            )
        picture = None if image is None else read_picture(Path(image) if isinstance(image, str) else image)
        width, height = self._canvas.size(options.size, picture.pixels.shape[1::-1] if picture else None)
        shape = (1, self._vae.channels, height // self._vae.scale, width // self._vae.scale)

        denoiser = self._denoiser
        steps = options.steps or denoiser.steps
        skipped = denoiser.skipped_steps(steps, options.strength or denoiser.strength) if picture else 0
        skipped = min(skipped, steps - 1)
        is_flow = isinstance(denoiser, Transformer)
        sampler = make_sampler(
            self._scheduler, options.scheduler, is_flow=is_flow, steps=steps, skipped=skipped
        )
        seed = secrets.randbits(32) if options.seed is None else options.seed
        random = np.random.default_rng(seed)

        def noise() -> Floats:
            return random.standard_normal(shape, np.float32)

        clocks: Clocks = defaultdict(float)
        given_noise = None if latents is None else _checked_latents(latents, shape)
        predict = self._guided(prompt, options, clocks)
        metrics = ImageGenerationPerfMetrics(
            load_time=self._load_time, text_encoder_infer_duration=dict(clocks)
        )
        clean = self._vae.encode(picture, (width, height), noise, clocks) if picture else None
        first = sampler.start(noise() if given_noise is None else given_noise, clean)
        last, in_callbacks = self._follow(
            sampler.run(first, predict, noise), steps - skipped, on_step, clocks, metrics
        )
        pixels = self._vae.decode(last, clocks)
        metrics.vae_encoder_infer_duration = clocks["vae_encoder"]
        metrics.vae_decoder_infer_duration = clocks["vae_decoder"]
        metrics.generate_duration = milliseconds_since(started) - in_callbacks
        return Painting(pixels=pixels, seed=seed, metrics=metrics)

    def close(self) -> None:
        self._parts.close()

    def _guided(self, prompt: str, options: PaintOptions, clocks: Clocks) -> Predict:
        """The denoiser's output, pushed from that of the negative prompt towards that of `prompt`."""
        guidance = self._denoiser.guidance if options.guidance is None else options.guidance
        if options.negative_prompt and guidance <= 1:
            raise ConfigError(f"negative_prompt has no effect at guidance = {guidance:g}. Raise it above 1.")
        prompts = [options.negative_prompt, prompt] if guidance > 1 else [prompt]
        read = self._denoiser.read([*map(_checked_prompt, prompts)], clocks)

        def predict(latents: Floats, timestep: float) -> Floats:
            outputs = self._denoiser.predict(latents, timestep, read, clocks)
            return outputs[:1] + guidance * (outputs[1:] - outputs[:1]) if guidance > 1 else outputs

        return predict

    def _follow(
        self,
        steps: Iterator[Floats],
        total: int,
        on_step: OnStep | None,
        clocks: Clocks,
        metrics: ImageGenerationPerfMetrics,
    ) -> tuple[Floats, float]:
        """The last latents, and the time spent in `on_step`."""
        name, raw = self._denoiser.network.name, metrics.raw
        in_network = raw.unet_inference_durations if name == "unet" else raw.transformer_inference_durations
        in_callbacks = 0.0
        for done in range(1, total + 1):
            started = time.perf_counter()
            with np.errstate(all="ignore"):  # Decoding refuses what overflowed.
                latents = next(steps)
            raw.iteration_durations.append(milliseconds_since(started))
            in_network.append(clocks.pop(name))
            started = time.perf_counter()
            if on_step is not None and on_step(done, total) is True:
                raise CancelledError(f"on_step cancelled the picture after step {done} of {total}.")
            in_callbacks += milliseconds_since(started)
        return latents, in_callbacks


def _checked_prompt(prompt: Any) -> str:
    if not isinstance(prompt, str):
        raise InputError(f"A prompt is text, not {prompt!r:.60}.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"The prompt has {len(prompt):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}."
        )
    with reraised_as(InputError, "The prompt is not valid Unicode"):
        prompt.encode()
    return prompt


def _checked_latents(latents: ArrayLike, shape: tuple[int, ...]) -> Floats:
    with reraised_as(InputError, "latents is not an array of numbers"):
        array = np.asarray(latents, np.float32)
    if array.shape not in (shape, shape[1:]):
        raise InputError(f"At this size latents has the shape {list(shape)}, not {list(array.shape)}.")
    return array.reshape(shape)
