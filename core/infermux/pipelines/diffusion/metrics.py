"""Timings of one picture, in milliseconds."""

import math
from typing import Any

import attrs

from infermux.contract.metrics import MeanStd


@attrs.define(kw_only=True)
class RawImageMetrics:
    """One sample a denoising step. A model has a UNet or a transformer, so one list stays empty."""

    iteration_durations: list[float] = attrs.Factory(list)
    unet_inference_durations: list[float] = attrs.Factory(list)
    transformer_inference_durations: list[float] = attrs.Factory(list)


@attrs.define(kw_only=True)
class ImageGenerationPerfMetrics:
    """What a painting cost, in milliseconds."""

    load_time: float = 0.0
    #: The call, without the time spent in `on_step`.
    generate_duration: float = 0.0
    #: By the encoder's folder: `text_encoder`, `text_encoder_2`, `text_encoder_3`.
    text_encoder_infer_duration: dict[str, float] = attrs.Factory(dict)
    vae_encoder_infer_duration: float = 0.0
    vae_decoder_infer_duration: float = 0.0
    raw: RawImageMetrics = attrs.field(factory=RawImageMetrics, repr=False)

    @property
    def iteration_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.iteration_durations)

    @property
    def unet_infer_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.unet_inference_durations)

    @property
    def transformer_infer_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.transformer_inference_durations)

    @property
    def inference_duration(self) -> float:
        """All networks together."""
        denoising = (*self.raw.unet_inference_durations, *self.raw.transformer_inference_durations)
        vae = self.vae_encoder_infer_duration + self.vae_decoder_infer_duration
        return math.fsum([*self.text_encoder_infer_duration.values(), *denoising, vae])

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain JSON values. NaN becomes `None`."""
        result = attrs.asdict(self) | {"inference_duration": self.inference_duration}
        for name in ("iteration_duration", "unet_infer_duration", "transformer_infer_duration"):
            statistic = attrs.asdict(getattr(self, name))
            result[name] = {key: None if math.isnan(value) else value for key, value in statistic.items()}
        return result
