import sys
from pathlib import Path
from typing import Any

from infermux.plugin import (
    CacheSpec,
    Decoder,
    DecoderEngine,
    LoadRequest,
    ModelError,
    Step,
    UnsupportedFeatureError,
    read_text_assets,
)
from infermux_openvino.convert.converter import MODEL_FILE, convert
from infermux_openvino.decode.blocks import block_memory
from infermux_openvino.decode.inputs import foreign_inputs
from infermux_openvino.decode.npu import NpuDecoder
from infermux_openvino.decode.paged import PagedDecoder
from infermux_openvino.decode.paging import page_model
from infermux_openvino.decode.rows import add_rows_input
from infermux_openvino.decode.stateful import StatefulDecoder
from infermux_openvino.devices.compiling import compile_model
from infermux_openvino.devices.discovery import is_arm
from infermux_openvino.devices.precision import require_precision, weights_of
from infermux_openvino.runtime import ov, shared_core

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


class OpenVINOEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        path = request.model.path if request.model.format == "openvino" else convert(request) / MODEL_FILE
        assets = read_text_assets(request.model) if request.device.kind == "npu" else None  # For its window.
        super().__init__(
            request, lambda: _open_decoder(path, request, assets.window if assets else None), assets
        )


def _open_decoder(path: Path, request: LoadRequest, window: int | None) -> Decoder[Any]:
    model = _read_decoder(path)
    weights = weights_of(model)
    if request.model.format == "openvino":  # A checkpoint was checked before it was converted.
        require_precision(request, weights)
    if request.device.kind == "npu":
        return NpuDecoder(model, weights, request, window)
    # OpenVINO has no paged kernel for Apple's CPUs, and finding that out would take a compilation.
    cannot_page = sys.platform == "darwin" and is_arm()
    if request.options.attention == "paged" or (request.options.attention == "auto" and not cannot_page):
        try:
            return _paged_decoder(model, weights, request)
        except (ImportError, RuntimeError, ModelError) as error:
            if request.options.attention == "paged":
                raise UnsupportedFeatureError(
                    f"openvino cannot page {request.model.name} here; use attention='auto'. {error}"
                ) from error
            model = _read_decoder(path)
    add_rows_input(model)
    return StatefulDecoder(compile_model(shared_core(), model, weights, request), model, weights)


def _read_decoder(path: Path) -> ov.Model:
    model = shared_core().read_model(path)
    inputs = foreign_inputs(model)
    has_logits = any("logits" in port.get_names() for port in model.outputs)
    if not (model.get_variables() and has_logits and {"input_ids"} <= inputs <= _INPUTS):
        raise ModelError(
            f"{path} is not a stateful decoder-only model: it takes {', '.join(sorted(inputs)[:6])}. "
            "Export it with `optimum-cli export openvino --task text-generation-with-past`."
        )
    return model


def _paged_decoder(model: ov.Model, weights: str, request: LoadRequest) -> PagedDecoder:
    config = request.model.read_json("config.json")
    window = (config.get("text_config") or config).get("max_position_embeddings")
    rings = page_model(model, request.settings.max_num_tokens or window or 0)
    add_rows_input(model)
    compiled = compile_model(shared_core(), model, weights, request)
    decoder = PagedDecoder(compiled, weights, rings, block_memory(request.device), request.kv_cache_bytes)
    # Some devices and head sizes have no paged kernel, which shows only when it first runs.
    cache = decoder.new_cache(CacheSpec(max_tokens=1))
    decoder.forward([Step(cache=cache, tokens=[0], logit_rows=1)])
    cache.close()
    return decoder
