"""The part of a vision-language model that sees."""

from infermux.contract.backend import LoadRequest
from infermux.contract.vision import Vision
from infermux.models.layout import CHECKPOINT
from infermux.models.vision.smolvlm import MODEL_TYPES, SmolVLMVision


def open_vision(request: LoadRequest) -> Vision | None:
    """The model's vision on the request's backend and device, or `None` if it does not see."""
    model = request.model
    if model.format != CHECKPOINT or model.read_json("config.json").get("model_type") not in MODEL_TYPES:
        return None
    return SmolVLMVision(request)
