"""How a model that the operator has named is recognised, sized and loaded."""

import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs

from infermux.contract.backend import Backend, LoadRequest
from infermux.contract.errors import UnsupportedFeatureError
from infermux.contract.protocols import Progress
from infermux.loading.config import Config
from infermux.loading.kinds import Kind, kind_of_model
from infermux.loading.load import load_engine, with_request
from infermux.loading.pipelines import load_pipeline
from infermux.loading.registry import Registry
from infermux.models.gguf.naming import GGUF
from infermux.models.layout import CHECKPOINT, DIFFUSION, Found, weight_files
from infermux.models.vision import convert_vision

CHAT = "chat"
# For a runtime's own buffers and its repacked weights.
_OVERHEAD = 1.25


@attrs.define(kw_only=True)
class Recipe:
    registry: Registry
    #: Gives the settings, which depend on the kind of model.
    config_for: Callable[[Kind | None], Config]
    #: `None` until the model's files have told its kind.
    config: Config | None = None
    #: A chat model's part of the machine, as settings that any source may override.
    share: Mapping[str, Any] = attrs.Factory(dict)

    @property
    def kind(self) -> str | None:
        if self.config is None:
            return None
        return self.config.kind.name if self.config.kind else CHAT

    @property
    def session_defaults(self) -> Mapping[str, Any]:
        return self.config.session if self.config else {}

    def recognise(self) -> Config:
        """It downloads no weights."""
        if self.config is None:
            config = self.config_for(None)
            formats = {format for backend in self.registry.backends.values() for format in backend.formats}
            kind = kind_of_model((config.targets or [config.settings])[0], formats, lambda *_: None)
            self.config = self.config_for(kind)
        return self.config

    def prepare(self, progress: Progress | None) -> int:
        """Download and convert the model, and estimate the bytes that it will keep in memory."""
        config = self.recognise()

        def weight_bytes(backend: Backend, request: LoadRequest) -> int:
            if config.kind is None and request.model.format in (CHECKPOINT, GGUF):
                try:
                    folders = [backend.convert(request), convert_vision(request)]
                except UnsupportedFeatureError:  # It runs the checkpoint itself.
                    return _unconverted_bytes(request)
                return sum(file.stat().st_size for folder in folders if folder for file in folder.rglob("*"))
            return _unconverted_bytes(request)

        size = round(_OVERHEAD * with_request(config, self.registry, progress, weight_bytes))
        if config.kind:
            return size
        return size + (config.with_defaults(self.share).settings.prefix_cache_bytes or 0)

    def load(self, progress: Progress | None) -> Any:
        config = self.recognise()
        if config.kind:
            return load_pipeline(config, self.registry, pkgutil.resolve_name(config.kind.pipeline), progress)
        try:
            return load_engine(config.with_defaults(self.share), self.registry, progress)
        except UnsupportedFeatureError:
            if not self.share:
                raise
        return load_engine(config, self.registry, progress)  # Its runtime keeps a cache of its own.


def _unconverted_bytes(request: LoadRequest) -> int:
    model = request.model
    folder = model.path.parent
    # A model that is one file may lie in any folder, even above all of a user's others.
    files = {
        p.relative_to(folder).as_posix() for p in folder.glob("**/*" if model.format == DIFFUSION else "*")
    }
    names = weight_files(Found(PurePosixPath(model.path.name), model.format), files)
    if model.format == "mlc":  # Its backend finds the shards.
        names = [name for name in files if name.endswith(".bin")]
    stated = model.read_json("config.json")
    is_widened = model.format == CHECKPOINT and "16" in str(stated.get("dtype") or stated.get("torch_dtype"))
    return sum(Path(folder, name).stat().st_size for name in names) * (2 if is_widened else 1)
