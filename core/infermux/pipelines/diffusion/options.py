"""What a call of `paint` may set, and the sizes that a model can paint."""

import math
import re
from typing import Literal

import attrs

from infermux.contract.errors import ConfigError
from infermux.contract.fields import setting

MAX_STEPS = 500
MAX_SIDE = 2048
# Attention's memory grows with the square of the area, so a photo is not painted at its own size.
_LARGEST_KEPT_AREA = 1024 * 1024

SchedulerName = Literal["ddim", "pndm", "euler", "euler_ancestral", "dpm_solver", "flow_euler"]


@attrs.frozen(kw_only=True)
class PaintOptions:
    negative_prompt: str = setting("", "What the picture should not show. It needs guidance above 1.")
    steps: int | None = setting(
        None, "Denoising steps. Default: 50, for SD3 28.", minimum=1, maximum=MAX_STEPS
    )
    guidance: float | None = setting(
        None, "How closely to follow the prompt; 1 or less is off. Default: 7.5, for SD3 7.", minimum=0
    )
    size: str | None = setting(None, "WIDTHxHEIGHT, or one side. Default: the image's, else the model's own.")
    seed: int | None = setting(None, "Default: a random one, which the result reports.", minimum=0)
    strength: float | None = setting(
        None, "The share of the steps that repaints the image. Default: 0.8, for SD3 0.6.", above=0, maximum=1
    )
    scheduler: SchedulerName | None = setting(None, "Default: the model's own.")


@attrs.frozen(kw_only=True)
class Canvas:
    """The sizes of one model, in pixels."""

    native_side: int
    multiple: int
    longest_side: int

    def size(self, wanted: str | None, image: tuple[int, int] | None) -> tuple[int, int]:
        """The width and height to paint at, from the `size` option and the size of the starting image."""
        if wanted is None:
            return self._near(*image) if image else (self.native_side, self.native_side)
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[xX×*,]\s*([0-9]{1,9})\s*)?", wanted)
        if not match:
            raise ConfigError(f"size = {wanted!r:.40} is not a width and a height, such as 512x768.")
        size = int(match[1]), int(match[2] or match[1])
        if any(side % self.multiple or not 0 < side <= self.longest_side for side in size):
            raise ConfigError(
                f"This model cannot paint size {size[0]}x{size[1]}: each side is a multiple of "
                f"{self.multiple}, up to {self.longest_side}. Its own size is {self.native_side}."
            )
        return size

    def _near(self, width: int, height: int) -> tuple[int, int]:
        scale = self.native_side / math.sqrt(width * height) if width * height > _LARGEST_KEPT_AREA else 1
        scale = min(scale, self.longest_side / max(width, height))
        across, down = (max(1, round(side * scale) // self.multiple) for side in (width, height))
        return across * self.multiple, down * self.multiple
