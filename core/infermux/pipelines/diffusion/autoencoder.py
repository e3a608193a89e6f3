"""Between pixels and latents."""

from collections.abc import Callable

import numpy as np

from infermux.contract.errors import InferenceError, UnsupportedFeatureError
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture
from infermux.media import require_library
from infermux.pipelines.diffusion.parts import Clocks, Parts


class Autoencoder:
    def __init__(self, parts: Parts) -> None:
        self._decoder = parts.open("vae_decoder", ["latent_sample"], ["sample"])
        has_encoder = "vae_encoder" in parts
        self._encoder = parts.open("vae_encoder", ["sample"], ["latent_parameters"]) if has_encoder else None
        config = self._decoder.config
        self.channels = int(self._decoder.required("latent_channels"))
        #: Pixels a latent, each way.
        self.scale: int = 2 ** (len(self._decoder.required("block_out_channels")) - 1)
        self._factor = float(config.get("scaling_factor", 0.18215))
        self._shift = float(config.get("shift_factor") or 0)

    def encode(
        self, picture: Picture, size: tuple[int, int], noise: Callable[[], Floats], clocks: Clocks
    ) -> Floats:
        """A draw from the latents of `picture`, stretched to `size`."""
        if self._encoder is None:
            raise UnsupportedFeatureError("This export has no vae_encoder, so it cannot start from an image.")
        pillow = require_library("PIL.Image")
        resized = pillow.fromarray(picture.pixels).resize(size, pillow.Resampling.LANCZOS)
        sample = np.asarray(resized, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
        parameters = self._encoder.run({"sample": sample}, clocks)["latent_parameters"]
        mean, log_variance = np.split(parameters.astype(np.float32), 2, axis=1)
        latents: Floats = mean + np.exp(log_variance.clip(-30, 20) / 2) * noise()
        return (latents - self._shift) * self._factor

    def decode(self, latents: Floats, clocks: Clocks) -> Floats:
        """`[height, width, 3]`, from 0 to 1."""
        sample = self._decoder.run({"latent_sample": latents / self._factor + self._shift}, clocks)["sample"]
        if not np.isfinite(sample).all():
            raise InferenceError(
                "The model gave pixels that are not numbers. Lower guidance, or use a float32 export."
            )
        pixels: Floats = (sample[0].transpose(1, 2, 0).astype(np.float32, order="C") / 2 + 0.5).clip(0, 1)
        return pixels
