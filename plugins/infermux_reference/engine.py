from infermux.plugin import (
    DecoderEngine,
    LoadRequest,
    UnsupportedFeatureError,
    read_architecture,
    require_activations,
)
from infermux_reference.decoder import ReferenceDecoder
from infermux_reference.operations import NumpyOperations


class ReferenceEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        if (weights := request.settings.weights) not in ("auto", "float32"):
            raise UnsupportedFeatureError(f"The reference backend has only float32 weights, not {weights}.")
        require_activations(request, "float32", ("float32",))
        architecture = read_architecture(request)
        program = NumpyOperations()
        architecture.build(program)
        super().__init__(request, lambda: ReferenceDecoder(program, architecture.vocab_size, request.threads))
