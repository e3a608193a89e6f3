"""Finds the models in a list of file names, which may be a folder's or a hub repository's."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

import attrs

from infermux.contract.errors import ModelError
from infermux.contract.files import SIDE_FILES
from infermux.models.gguf.naming import GGUF, has_tag, is_companion, parts_of

CHECKPOINT = "safetensors"
_INDEX = "model.safetensors.index.json"
PIPER, DIFFUSION = "piper", "diffusion"
KNOWN_FORMATS = (CHECKPOINT, "onnx", "openvino", "mlc", GGUF, PIPER, DIFFUSION)

#: A diffusion model's main file, and its subfolders.
PIPELINE_INDEX = "model_index.json"
DIFFUSION_EXPORT = "optimum-cli export onnx -m MODEL --task text-to-image OUT"
DENOISERS = ("unet", "transformer")
_TEXT_PARTS = [f"{part}{n}" for part in ("tokenizer", "text_encoder") for n in ("", "_2", "_3")]
_DIFFUSION_PARTS = ("scheduler", *_TEXT_PARTS, "vae_encoder", "vae_decoder", *DENOISERS)
_PART_FILES = ("*.json", "merges.txt", "model.onnx*", "*.pb")


@attrs.frozen(order=True)
class Found:
    main: PurePosixPath
    format: str


def find_models(
    files: Collection[str], variant: str | None, more_formats: Collection[str] = ()
) -> list[Found]:
    """The models that `variant` names. One at its top hides those in subfolders."""
    wanted = PurePosixPath(variant or ".")
    models = []
    for path in map(PurePosixPath, files):
        is_named = path.is_relative_to(wanted) or path.name == f"{variant}.onnx"
        is_named = is_named or (variant is not None and path.suffix == ".gguf" and has_tag(path, variant))
        if is_named and (name := _format_of(path, files, more_formats)):
            models.append(Found(path, name))
    at_the_top = [model for model in models if model.main.parent == wanted]
    if at_the_top and all(model.format == GGUF for model in at_the_top):
        # Repositories keep their larger quantisations, which are split, in subfolders.
        return sorted(model for model in models if model.format == GGUF)
    return sorted(at_the_top or models)


def choose_model(models: Sequence[Found], formats: Sequence[str], name: str) -> Found | None:
    """The one model that a backend with these `formats` should load, if it can load any."""
    usable = [model for model in models if model.format in formats]
    if not usable:
        return None
    folders = [model.main.parent for model in usable]
    best = min(formats.index(model.format) for model in usable)
    rivals = usable if len(set(folders)) > 1 else [m for m in usable if m.format == formats[best]]
    if len(rivals) > 1:
        choices = ", ".join(
            str(m.main if folders.count(m.main.parent) > 1 else m.main.parent) for m in rivals
        )
        by_tag = f". Or name a quantisation, as in {name}:Q4_K_M" * (rivals[0].format == GGUF)
        raise ModelError(f"{name} holds several models. Set variant to one of: {choices}{by_tag}")
    return rivals[0]


def side_files(model: Found, files: Collection[str]) -> list[str]:
    """The nearest of each side file, from the model's folder up to the top."""
    nearest = (
        next((str(folder / name) for folder in model.main.parents if str(folder / name) in files), None)
        for name in SIDE_FILES
    )
    return [name for name in nearest if name]


def weight_files(model: Found, files: Collection[str]) -> list[str]:
    """The files that hold the weights, with the one that `is_complete` looks for last."""
    main = model.main
    if model.format == DIFFUSION:
        return [str(main), *_diffusion_files(main.parent, files)]
    siblings = sorted(path for path in map(PurePosixPath, files) if path.parent == main.parent)
    parts: list[PurePosixPath] = []
    if main.name == _INDEX:
        parts = [path for path in siblings if path.match("model*.safetensors")]
    elif model.format == GGUF:
        parts = [path for path in parts_of(main)[1:] if path in siblings]
    elif model.format == "openvino":
        parts = [main.with_suffix(".bin")]
    elif model.format in ("onnx", PIPER):
        # External data is usually named after its graph: model.onnx.data, model.onnx_data_1.
        parts = [path for path in siblings if path != main and path.name.startswith(main.name)]
        parts += [path for path in siblings if path.suffix == ".data" and ".onnx" not in path.name]
    return [str(path) for path in (*parts, main)]


def is_complete(model: Found, files: Collection[str]) -> bool:
    """Whether `files`, which were downloaded in order, hold all of `model`."""
    if model.format == DIFFUSION:
        return any(str(model.main.parent / name / "model.onnx") in files for name in DENOISERS)
    if model.format in (GGUF, PIPER) or model.format not in KNOWN_FORMATS:
        return True
    return any(name.endswith("tokenizer.json") for name in side_files(model, files))


def _diffusion_files(folder: PurePosixPath, files: Collection[str]) -> list[str]:
    paths = sorted(map(PurePosixPath, files), key=lambda path: (path.suffix == ".onnx", path))
    return [
        str(path)
        for part in _DIFFUSION_PARTS
        for path in paths
        if path.parent == folder / part and any(map(path.match, _PART_FILES))
    ]


def _format_of(path: PurePosixPath, files: Collection[str], more_formats: Collection[str]) -> str | None:
    if path.name == "model.safetensors":
        return CHECKPOINT
    if path.name == _INDEX and str(path.with_name("model.safetensors")) not in files:
        return CHECKPOINT
    if path.name == "mlc-chat-config.json":
        return "mlc"
    if path.suffix == ".onnx":
        return PIPER if f"{path}.json" in files else "onnx"
    if path.suffix == ".gguf":
        return GGUF if path == parts_of(path)[0] and not is_companion(path) else None
    if path.name == PIPELINE_INDEX:
        return DIFFUSION
    if path.suffix == ".xml" and str(path.with_suffix(".bin")) in files and "tokenizer" not in path.name:
        return "openvino"
    extension = path.suffix.removeprefix(".")
    return extension if extension in more_formats and extension not in KNOWN_FORMATS else None
