from pathlib import Path
from typing import Any

import psutil

from infermux.plugin import (
    CacheSpec,
    Decoder,
    DecoderEngine,
    LoadRequest,
    ModelError,
    Step,
    UnsupportedFeatureError,
    require_weights,
)
from infermux_openvino.convert import MODEL_FILE, convert
from infermux_openvino.paged import PagedDecoder, page_model
from infermux_openvino.precision import precision_properties, require_applied, weights_of
from infermux_openvino.rows import ROWS, add_rows_input
from infermux_openvino.runtime import ov
from infermux_openvino.stateful import StatefulDecoder

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx", ROWS}


class OpenVINOEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        path = request.model.path if request.model.format == "openvino" else convert(request) / MODEL_FILE
        super().__init__(request, lambda: _open_decoder(path, request))


def _open_decoder(path: Path, request: LoadRequest) -> Decoder[Any]:
    core = ov.Core()
    model = _read_decoder(core, path)
    weights = weights_of(model)
    require_weights(request, weights)
    properties = precision_properties(request, weights, core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    properties["INFERENCE_NUM_THREADS"] = request.threads
    if request.threads < (psutil.cpu_count(logical=False) or 1):
        properties["ENABLE_CPU_PINNING"] = False  # Or all such engines would crowd onto the first cores.

    def compiled(model: ov.Model) -> ov.CompiledModel:
        add_rows_input(model)
        result = core.compile_model(model, "CPU", properties)
        require_applied(result, properties)
        return result

    if request.options.attention != "stateful":
        try:
            page_model(model)
            return _tried(PagedDecoder(compiled(model), weights))
        except (ImportError, RuntimeError, ModelError) as error:
            if request.options.attention == "paged":
                raise UnsupportedFeatureError(
                    f"openvino cannot page {request.model.name} here; use attention='auto'. {error}"
                ) from error
            model = _read_decoder(core, path)
    return StatefulDecoder(compiled(model), model, weights)


def _read_decoder(core: ov.Core, path: Path) -> ov.Model:
    model = core.read_model(path)
    inputs = {port.get_any_name() for port in model.inputs}
    has_logits = any("logits" in port.get_names() for port in model.outputs)
    if not (model.get_variables() and has_logits and {"input_ids"} <= inputs <= _INPUTS):
        raise ModelError(
            f"{path} is not a stateful decoder-only model: it takes {', '.join(sorted(inputs)[:6])}. "
            "Export it with `optimum-cli export openvino --task text-generation-with-past`."
        )
    return model


def _tried(decoder: PagedDecoder) -> PagedDecoder:
    """Some CPUs and head sizes have no paged kernel, which shows only when it first runs."""
    cache = decoder.new_cache(CacheSpec(max_tokens=1))
    decoder.forward([Step(cache=cache, tokens=[0], logit_rows=1)])
    cache.close()
    return decoder
