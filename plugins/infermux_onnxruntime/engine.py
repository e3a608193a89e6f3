from pathlib import Path

from infermux.plugin import DecoderEngine, LoadRequest, require_activations, require_weights
from infermux_onnxruntime.convert import MODEL_FILE, convert
from infermux_onnxruntime.decoder import OnnxDecoder
from infermux_onnxruntime.options import OnnxRuntimeOptions
from infermux_onnxruntime.runtime import ort
from infermux_onnxruntime.survey import survey_model

_FATAL_ONLY = 4  # Errors arrive as exceptions; the log would print them a second time.


class OnnxRuntimeEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        path = request.model.path if request.model.format == "onnx" else convert(request) / MODEL_FILE
        super().__init__(request, lambda: _open_decoder(path, request))


def _open_decoder(path: Path, request: LoadRequest) -> OnnxDecoder:
    survey = survey_model(path, request.model)
    require_weights(request, survey.weights)
    require_activations(request, survey.weights, (survey.activations,))
    own: OnnxRuntimeOptions = request.options
    options = ort.SessionOptions()
    options.intra_op_num_threads = request.threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(own.spin)))
    if own.custom_ops_library:
        options.register_custom_ops_library(str(own.custom_ops_library))
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    return OnnxDecoder(session, survey)
