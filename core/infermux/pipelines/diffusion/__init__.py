"""Paints with ONNX exports of Stable Diffusion and SD3."""

from infermux.pipelines.diffusion.metrics import ImageGenerationPerfMetrics
from infermux.pipelines.diffusion.options import PaintOptions
from infermux.pipelines.diffusion.painter import Painter
from infermux.pipelines.diffusion.painting import Painting

__all__ = ["ImageGenerationPerfMetrics", "PaintOptions", "Painter", "Painting"]
