from pathlib import Path

import attrs

from infermux.plugin import DecoderEngine, LoadRequest, UnsupportedFeatureError, require_activations
from infermux_onnxruntime.convert.converter import MODEL_FILE, convert
from infermux_onnxruntime.decode.decoder import OnnxDecoder
from infermux_onnxruntime.decode.interface import read_interface, saved_interface
from infermux_onnxruntime.devices.discovery import provider_for
from infermux_onnxruntime.devices.opening import open_session
from infermux_onnxruntime.devices.provider import Provider


class OnnxRuntimeEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        provider = provider_for(request)
        provider.confirm(request.settings.allow_emulation)
        request = attrs.evolve(request, device=provider.device)
        path = request.model.path if request.model.format == "onnx" else convert(request) / MODEL_FILE
        super().__init__(request, lambda: _open_decoder(path, provider, request))


def _open_decoder(path: Path, provider: Provider, request: LoadRequest) -> OnnxDecoder:
    interface = (
        read_interface(path, request.model) if request.model.format == "onnx" else saved_interface(path)
    )
    require_activations(request, interface.weights, (interface.activations,))
    if interface.states and provider.memory:
        raise UnsupportedFeatureError(
            f"{request.model.name} has recurrent state ({interface.states[0].past}), which onnxruntime "
            f"cannot keep on {request.device.name}. Set device='cpu'."
        )
    session = open_session(path, provider, request, bounds_pairs=request.model.format != "onnx")
    return OnnxDecoder(session, provider, interface, request)
