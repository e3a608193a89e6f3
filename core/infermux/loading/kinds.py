"""The kinds of model that are not chat models, and how each is recognised."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

import attrs

from infermux.contract.errors import ConfigError, ModelError
from infermux.contract.files import read_json
from infermux.contract.protocols import Progress
from infermux.contract.settings import EngineSettings
from infermux.models.encoders.folder import has_architecture, nearest, task_of
from infermux.models.gguf.naming import GGUF
from infermux.models.layout import (
    CHECKPOINT,
    DIFFUSION,
    DIFFUSION_EXPORT,
    PIPER,
    Found,
    is_complete,
    side_files,
)
from infermux.models.sources import Source, open_source

_VOICES = "rhasspy/piper-voices"
_DEFAULT_VOICE = "en_US-ljspeech-medium"
_VOICE_NAME = re.compile(r"[a-z]{2,3}_[A-Z]{2}-\w+-(x_low|low|medium|high)")
_PAINTABLE = re.compile(r"(ORT|Onnx)?StableDiffusion3?(Img2Img)?Pipeline")


@attrs.frozen(kw_only=True)
class Kind:
    #: Its table in a config file. The loader is `load_` and this.
    name: str
    command: str
    format: str
    #: Its class, as `module:name`.
    pipeline: str
    description: str
    default_model: str | None = None


TRANSCRIBER = Kind(
    name="transcriber",
    command="transcribe",
    format=CHECKPOINT,
    pipeline="infermux.pipelines.whisper:Transcriber",
    description="a Whisper checkpoint (model.safetensors with its config.json)",
    default_model="openai/whisper-base",
)
SPEAKER = Kind(
    name="speaker",
    command="speak",
    format=PIPER,
    pipeline="infermux.pipelines.speech:Speaker",
    description="a Piper voice (NAME.onnx with NAME.onnx.json beside it)",
    default_model=_VOICES,
)
PAINTER = Kind(
    name="painter",
    command="paint",
    format=DIFFUSION,
    pipeline="infermux.pipelines.diffusion:Painter",
    description="a diffusion model (a folder with model_index.json, from `optimum-cli export onnx`)",
)
EMBEDDER = Kind(
    name="embedder",
    command="embed",
    format=CHECKPOINT,
    pipeline="infermux.pipelines.embedding:Embedder",
    description="an embedding model (an encoder, or any model with sentence-transformers' modules.json)",
    default_model="sentence-transformers/all-MiniLM-L6-v2",
)
RERANKER = Kind(
    name="reranker",
    command="rerank",
    format=CHECKPOINT,
    pipeline="infermux.pipelines.embedding:Reranker",
    description="a cross-encoder (a model that scores a query and a document together)",
    default_model="cross-encoder/ms-marco-MiniLM-L6-v2",
)
#: Their exports load too.
ENCODER_KINDS = (EMBEDDER, RERANKER)
KINDS = {kind.name: kind for kind in (TRANSCRIBER, SPEAKER, PAINTER, *ENCODER_KINDS)}


def with_default_model(kind: Kind, table: dict[str, object]) -> EngineSettings:
    """The settings in `table`, where a Piper voice's name stands for that voice on the hub."""
    model = table.get("model", kind.default_model)
    if not isinstance(model, str):
        raise ConfigError(f"There is no default {kind.name}. Set model to {kind.description}.")
    if kind is SPEAKER and model == _VOICES:
        table = {"variant": _DEFAULT_VOICE} | table
    elif kind is SPEAKER and _is_voice_name(model):
        model, table = _VOICES, {"variant": model} | table
    return EngineSettings(**table | {"model": model})  # type: ignore[arg-type]


def kind_of_model(settings: EngineSettings, formats: Collection[str], progress: Progress) -> Kind | None:
    """`None` is a chat model. `formats` are those of the installed backends."""
    if settings.model == _VOICES or _is_voice_name(settings.model):
        return SPEAKER
    source = open_source(settings, formats)
    return kind_of(source, source.models()[0], progress)


def kind_of(source: Source, model: Found, progress: Progress) -> Kind | None:
    """`None` is a chat model. No weights are downloaded."""
    return kind_among(model, source.files, lambda name: source.local(name, progress))


def kind_among(model: Found, files: Collection[str], local: Callable[[str], Path]) -> Kind | None:
    """`local` gives the path of one of the `files`."""
    if model.format == GGUF:
        return None
    if by_format := next((kind for kind in (SPEAKER, PAINTER) if kind.format == model.format), None):
        return by_format
    configs = (name for name in side_files(model, files) if name.rpartition("/")[2] == "config.json")
    is_whisper = any(read_json(local(name)).get("model_type") == "whisper" for name in configs)
    return TRANSCRIBER if is_whisper else KINDS.get(task_of(model, files, local) or "")


def require_kind(wanted: Kind | None, source: Source, model: Found, progress: Progress) -> None:
    """Refuse a model that another loader takes. `None` is a chat model. No weights are downloaded."""
    actual = kind_of(source, model, progress)
    if wanted in ENCODER_KINDS and actual is wanted:
        return
    if wanted is not actual and _may_serve_as(wanted, actual, source, model, progress):
        return
    if actual is not None and actual is not wanted:
        raise ModelError(
            f"{source.name} is {actual.description.partition(' (')[0]}. "
            f"Use infermux.load_{actual.name}, or `infermux {actual.command}`."
        )
    if wanted is not None and (actual is None or model.format != wanted.format):
        remedy = "Name the original." if actual else "For a chat model use infermux.load, or `infermux run`."
        raise ModelError(f"{source.name} is not {wanted.description}. {remedy}")
    if wanted is PAINTER:
        _require_paintable(source, model, progress)


def _may_serve_as(
    wanted: Kind | None, actual: Kind | None, source: Source, model: Found, progress: Progress
) -> bool:
    """The files do not always say what a model is for."""
    if actual not in (None, *ENCODER_KINDS) or not (name := nearest("config.json", model, source.files)):
        return False
    config = read_json(source.local(name, progress))
    if has_architecture(config, "ForCausalLM"):  # Qwen3-Reranker answers yes or no, as a chat model does.
        return wanted is None or (
            wanted is RERANKER and actual is None and config.get("model_type") == "qwen3"
        )
    # A model with no head cannot chat, and may be an encoder that a plugin or an export brings.
    return (
        wanted is EMBEDDER and actual is None and not has_architecture(config, ("Generation", "LMHeadModel"))
    )


def repository_of(model: str) -> str:
    """The hub id in a name that may stand for one file: a Piper voice, or `owner/repo:Q4_K_M`."""
    return _VOICES if _is_voice_name(model) else model.partition(":")[0]


def _is_voice_name(model: str) -> bool:
    return bool(_VOICE_NAME.fullmatch(model)) and not os.path.exists(model)  # noqa: PTH110


def _require_paintable(source: Source, model: Found, progress: Progress) -> None:
    pipeline = read_json(source.local(str(model.main), progress)).get("_class_name")
    if not _PAINTABLE.fullmatch(str(pipeline)):
        raise ModelError(f"{source.name} is a {pipeline}. Painters are Stable Diffusion 1, 2 and 3.")
    if not is_complete(model, source.files):
        raise ModelError(
            f"{source.name} has no unet/model.onnx or transformer/model.onnx. Export it, and load the "
            f"folder OUT: {DIFFUSION_EXPORT}"
        )
