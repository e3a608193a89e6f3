from pathlib import Path
from typing import Any

from infermux.plugin import (
    Decoder,
    DecoderEngine,
    LoadRequest,
    ModelError,
    UnsupportedFeatureError,
)
from infermux_mlc.convert.converter import convert
from infermux_mlc.cpu.decoder import CpuDecoder
from infermux_mlc.cpu.library import is_cpu_library, read_cpu_library
from infermux_mlc.decode.decoder import MLCDecoder
from infermux_mlc.decode.library import load_library
from infermux_mlc.devices.building import library_for
from infermux_mlc.devices.discovery import largest_buffer, use_threads
from infermux_mlc.devices.loading import open_module, require_loadable
from infermux_mlc.format.conversation import read_assets
from infermux_mlc.format.folder import Folder, read_folder
from infermux_mlc.format.program import MAX_ROWS, PAGE

# A GPU's memory is taken at load, so by default it holds this many tokens, or one session's if that is more.
_DEFAULT_GPU_TOKENS = 8192


class MLCEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        given = _given_library(request)
        module = open_module(given, request.device) if given else None
        if request.model.format == "mlc":
            folder = read_folder(request.model.path.parent)
        else:
            folder = read_folder(convert(request, in_panels=module is None or is_cpu_library(module)))
        _require_runnable(request, folder)
        assets = read_assets(request.model, folder)
        path = given or library_for(request, folder)
        module = open_module(path, request.device) if module is None else module
        super().__init__(request, lambda: _open_decoder(request, folder, path, module, assets.window), assets)


def _require_runnable(request: LoadRequest, folder: Folder) -> None:
    if folder.program and folder.program.layout != request.device.kind:
        raise ModelError(
            f"The weights of {request.model.name} are packed for a {folder.program.layout.upper()}, and "
            f"mlc is on {request.device.name}. Set device='{folder.program.layout}', or convert the "
            "checkpoint for this device."
        )


def _given_library(request: LoadRequest) -> Path | None:
    if request.options.model_lib is None:
        return None
    path: Path = request.options.model_lib.expanduser().absolute()
    require_loadable(path)
    return path


def _open_decoder(
    request: LoadRequest, folder: Folder, path: Path, module: Any, window: int | None
) -> Decoder[Any]:
    use_threads(request.threads)
    if folder.program and is_cpu_library(module):
        kernels = read_cpu_library(path, module, request.device)
        _require_built_with(request, path, kernels.activations, kernels.cache_type)
        longest = request.settings.max_num_tokens or window or 0
        return CpuDecoder(request, kernels, folder, folder.program, longest)
    library = load_library(path, module, folder, request.device)
    _require_built_with(request, path, library.metadata.get("activations", folder.dtype), folder.dtype)
    return MLCDecoder(library, folder, _pool_tokens(request, folder, window))


def _require_built_with(request: LoadRequest, path: Path, activations: str, cache_type: str) -> None:
    for setting, built_with in {"activation_data_type": activations, "kv_cache_type": cache_type}.items():
        if (wanted := getattr(request.settings, setting)) not in ("default", built_with):
            raise UnsupportedFeatureError(
                f"{setting}='{wanted}' was asked for, but mlc's library {path} was compiled for "
                f"{built_with}. Leave model_lib unset, or use {setting}='default'."
            )


def _pool_tokens(request: LoadRequest, folder: Folder, window: int | None) -> int:
    session = request.settings.max_num_tokens or 0
    bounds = [request.kv_cache_bytes // (folder.layers * folder.layer_bytes_per_token)]
    if request.device.kind == "cpu":  # Memory is only taken as pages are first used.
        bounds.append(MAX_ROWS * max(session, window or 0, _DEFAULT_GPU_TOKENS))
    elif request.settings.kv_cache_bytes is None:
        bounds.append(max(session, _DEFAULT_GPU_TOKENS))
    if limit := largest_buffer(request.device):  # A layer's pages are one buffer, with up to two spare.
        bounds.append(limit // folder.layer_bytes_per_token - 2 * PAGE)
    return max(1, min(bounds))
