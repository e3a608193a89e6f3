from pathlib import Path

import attrs

from infermux.plugin import DecoderEngine, LoadRequest, require_activations, require_weights
from infermux_onnxruntime.convert import MODEL_FILE, convert
from infermux_onnxruntime.decoder import OnnxDecoder
from infermux_onnxruntime.devices import provider_for
from infermux_onnxruntime.options import OnnxRuntimeOptions
from infermux_onnxruntime.placement import RECORD_PLACEMENT, count_strays, require_on_device
from infermux_onnxruntime.provider import Provider
from infermux_onnxruntime.runtime import ort
from infermux_onnxruntime.survey import saved_survey, survey_model

_FATAL_ONLY = 4  # Errors arrive as exceptions; the log would print them a second time.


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
    options = session_options(request)
    if request.device.kind == "cpu":
        return OnnxDecoder(provider.open(path, options), provider, survey, request.kv_cache_bytes)
    options.add_session_config_entry(RECORD_PLACEMENT, "1")
    with provider.lock:
        session = provider.open(path, options)
        try:
            require_on_device(count_strays(session), request)
            return OnnxDecoder(session, provider, survey, request.kv_cache_bytes)
        finally:
            del session  # Or a refusal's traceback would keep the weights on the device.


def session_options(request: LoadRequest) -> ort.SessionOptions:
    own: OnnxRuntimeOptions = request.options
    options = ort.SessionOptions()
    options.intra_op_num_threads = request.threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(own.spin)))
    if own.custom_ops_library:
        options.register_custom_ops_library(str(own.custom_ops_library))
    return options
