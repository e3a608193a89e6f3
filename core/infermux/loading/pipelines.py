"""From settings to any model but a chat model. Each is imported only when it is asked for."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from infermux.contract.backend import Backend, LoadRequest
from infermux.contract.protocols import Progress
from infermux.loading.config import Config, read_config
from infermux.loading.inventory import recorded
from infermux.loading.kinds import EMBEDDER, PAINTER, RERANKER, SPEAKER, TRANSCRIBER, Kind
from infermux.loading.load import with_request
from infermux.loading.registry import Registry
from infermux.loading.self_check import require_right_answers
from infermux.models.conversion import require_weights
from infermux.models.layout import CHECKPOINT
from infermux.models.onnx_weights import weights_of_export

if TYPE_CHECKING:
    from infermux.pipelines.diffusion import Painter
    from infermux.pipelines.embedding import Embedder, Reranker
    from infermux.pipelines.speech import Speaker
    from infermux.pipelines.whisper import Transcriber

T = TypeVar("T")
_Path = str | os.PathLike[str] | None


def load_transcriber(
    model: _Path = None, *, config: _Path = None, on_progress: Progress | None = None, **settings: Any
) -> "Transcriber":
    """Load a Whisper checkpoint, by default `openai/whisper-base`.

    `settings` are `revision`, `variant`, `backend`, `device`, `allow_emulation`, `weights`, `threads`,
    `cache_dir`, `backends` and `targets`, as `load` takes them. They win over the config's `[transcriber]`.
    """
    from infermux.pipelines.whisper import Transcriber

    return _load(TRANSCRIBER, Transcriber, config, {"model": model, **settings}, on_progress)


def load_speaker(
    model: _Path = None, *, config: _Path = None, on_progress: Progress | None = None, **settings: Any
) -> "Speaker":
    """Load a Piper voice: a file, a folder, a hub id, or a name such as the default `en_US-ljspeech-medium`.

    `settings` are those of `load_transcriber`. They win over the config's `[speaker]`.
    """
    from infermux.pipelines.speech import Speaker

    return _load(SPEAKER, Speaker, config, {"model": model, **settings}, on_progress)


def load_painter(
    model: _Path = None, *, config: _Path = None, on_progress: Progress | None = None, **settings: Any
) -> "Painter":
    """Load an ONNX export of Stable Diffusion or SD3. There is no default.

    `settings` are those of `load_transcriber`. They win over the config's `[painter]`.
    """
    from infermux.pipelines.diffusion import Painter

    return _load(PAINTER, Painter, config, {"model": model, **settings}, on_progress)


def load_embedder(
    model: _Path = None, *, config: _Path = None, on_progress: Progress | None = None, **settings: Any
) -> "Embedder":
    """Load an embedding model, by default `sentence-transformers/all-MiniLM-L6-v2`.

    `settings` are those of `load_transcriber`. They win over the config's `[embedder]`.
    """
    from infermux.pipelines.embedding import Embedder

    return _load(EMBEDDER, Embedder, config, {"model": model, **settings}, on_progress)


def load_reranker(
    model: _Path = None, *, config: _Path = None, on_progress: Progress | None = None, **settings: Any
) -> "Reranker":
    """Load a cross-encoder, by default `cross-encoder/ms-marco-MiniLM-L6-v2`.

    `settings` are those of `load_transcriber`. They win over the config's `[reranker]`.
    """
    from infermux.pipelines.embedding import Reranker

    return _load(RERANKER, Reranker, config, {"model": model, **settings}, on_progress)


def load_pipeline(
    config: Config,
    registry: Registry,
    create: Callable[[LoadRequest], T],
    on_progress: Progress | None = None,
) -> T:
    """`config` comes from `Config.for_pipeline`, and `create` is that pipeline's class."""

    def use(_: Backend, request: LoadRequest) -> T:
        if request.model.format != CHECKPOINT and request.settings.weights != "auto":
            require_weights(request, weights_of_export(request.model.path))
        require_right_answers(request, "encoder" if config.kind in (EMBEDDER, RERANKER) else "graph")
        return create(request)

    assert config.kind is not None
    return with_request(config, registry, on_progress, recorded(use, config.kind.name))


def _load(
    kind: Kind,
    create: Callable[[LoadRequest], T],
    file: _Path,
    settings: dict[str, Any],
    on_progress: Progress | None,
) -> T:
    config = read_config(file, {kind.name: settings}).for_pipeline(kind.name)
    return load_pipeline(config, Registry.installed(), create, on_progress)
