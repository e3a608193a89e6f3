from pathlib import Path

import attrs

from infermux.plugin import DecoderEngine, LoadRequest, require_activations, require_weights
from infermux_onnxruntime.convert import MODEL_FILE, convert
from infermux_onnxruntime.decoder import OnnxDecoder
from infermux_onnxruntime.devices import provider_for
from infermux_onnxruntime.opening import open_session
from infermux_onnxruntime.provider import Provider
from infermux_onnxruntime.survey import saved_survey, survey_model


class OnnxRuntimeEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        provider = provider_for(request)
        provider.confirm(request.settings.allow_emulation)
        request = attrs.evolve(request, device=provider.device)
        path = request.model.path if request.model.format == "onnx" else convert(request) / MODEL_FILE
        super().__init__(request, lambda: _open_decoder(path, provider, request))


def _open_decoder(path: Path, provider: Provider, request: LoadRequest) -> OnnxDecoder:
    survey = survey_model(path, request.model) if request.model.format == "onnx" else saved_survey(path)
    require_weights(request, survey.weights)
    require_activations(request, survey.weights, (survey.activations,))
    return OnnxDecoder(open_session(path, provider, request), provider, survey, request.kv_cache_bytes)
