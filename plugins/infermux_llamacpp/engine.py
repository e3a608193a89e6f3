from contextlib import ExitStack

import attrs

from infermux.plugin import (
    DecoderEngine,
    LoadRequest,
    ModelError,
    ModelFiles,
    TextAssets,
    UnsupportedFeatureError,
    choose_kv_cache_type,
    gguf_weights,
    read_text_assets,
    require_activations,
    require_weights,
)
from infermux_llamacpp.decoder import LlamaCppDecoder
from infermux_llamacpp.model import Model
from infermux_llamacpp.sizing import measure
from infermux_llamacpp.tokenizer import LlamaCppTokenizer


class LlamaCppEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        weights = gguf_weights(request.model)
        require_weights(request, weights)
        if request.settings.supported_lora_ranks:
            raise UnsupportedFeatureError(
                "supported_lora_ranks is set, but llamacpp takes no adapters. Use another backend."
            )
        is_exact = weights == "float32" and request.device.kind == "cpu"
        require_activations(request, weights, ("float32",) if is_exact else ())
        usual = "float32" if is_exact else "float16"
        kv_type = choose_kv_cache_type(request, (usual, "float32", "float16", "int8"))
        super().__init__(request, lambda: _open_decoder(request, weights, kv_type), _assets(request.model))


def _open_decoder(request: LoadRequest, weights: str, kv_type: str) -> LlamaCppDecoder:
    with ExitStack() as on_failure:
        model = Model(request.model, request.device)
        on_failure.callback(model.close)
        if not model.generates_text:
            raise ModelError(
                f"{model.name} is not a decoder-only language model, which is all that llamacpp runs."
            )
        decoder = LlamaCppDecoder(model, measure(model, request, kv_type), weights)
        on_failure.pop_all()
    return decoder


def _assets(model: ModelFiles) -> TextAssets | None:
    """Where infermux reads the vocabulary, every backend has the same tokenizer."""
    if model.find("tokenizer.json"):
        return None
    tokenizer = LlamaCppTokenizer(model)
    return attrs.evolve(read_text_assets(model, tokenizer), adds_bos=tokenizer.adds_bos)
