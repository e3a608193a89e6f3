"""The ways in which safetensors checkpoints store weights, each shown as plain floats."""

from collections.abc import Mapping
from typing import Any

from infermux.contract.errors import ModelError
from infermux.models.checkpoint import Checkpoint
from infermux.models.fp8 import Fp8Checkpoint, is_fp8
from infermux.models.graph.weights import Tensors
from infermux.models.mxfp4 import Mxfp4Checkpoint
from infermux.models.stacked_experts import StackedExperts


def read_quantization(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The settings of a checkpoint in FP8 or MXFP4. One that is quantised in any other way is refused."""
    for part in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if settings := part.get(key):
                if not is_fp8(settings) and settings.get("quant_method") != "mxfp4":
                    raise ModelError(f"{key} in config.json is supported only for FP8 and MXFP4 weights")
                return dict(settings)
    return None


def plain_tensors(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Tensors:
    if (settings := read_quantization(config)) is None:
        return StackedExperts(checkpoint)
    return (
        StackedExperts(Fp8Checkpoint(checkpoint, settings))
        if is_fp8(settings)
        else Mxfp4Checkpoint(checkpoint)
    )
