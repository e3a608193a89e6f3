"""Where a model's files come from: a folder, or the Hugging Face hub."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

import attrs

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import ModelFiles
from infermux.contract.protocols import Progress
from infermux.contract.remedies import unread_weights
from infermux.contract.settings import EngineSettings
from infermux.models import hub
from infermux.models.gguf.naming import GGUF, is_gguf, parts_of
from infermux.models.layout import Found, find_models, is_complete, side_files, weight_files

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TAGGED = re.compile(r"([^:]+/[^:]+):([\w.-]+)", re.ASCII)  # owner/repo:Q4_K_M
_DEEPEST_SUBFOLDER = 4
_MOST_FILES = 20_000


class Source(ABC):
    """A listing of files, which `fetch` makes local."""

    #: Of a hub model, only a placeholder until a file has been fetched.
    root: Path
    files: Collection[str]
    revision: str | None = None

    def __init__(self, name: str, variant: str | None, formats: Collection[str]) -> None:
        self.name = name
        self._variant = variant
        self._formats = formats

    def models(self) -> list[Found]:
        if found := find_models(self.files, self._variant, self._formats):
            return found
        if self._variant and (others := find_models(self.files, None, self._formats)):
            choices = ", ".join(str(model.main) for model in others)
            raise ModelError(f"{self.name} has no model at variant '{self._variant}'. It holds: {choices}")
        raise unread_weights(self.name, self.files) or ModelError(
            f"{self.name} holds no model that an installed backend knows: no model.safetensors, "
            "ONNX graph, OpenVINO .xml with its .bin, mlc-chat-config.json, model_index.json or GGUF file."
        )

    def describe(self, model: Found) -> ModelFiles:
        return ModelFiles(
            name=self.name,
            format=model.format,
            path=self.root / model.main,
            folders=tuple(self.root / folder for folder in model.main.parents),
            fingerprint=self._fingerprint(model),
            revision=self.revision,
        )

    def local(self, name: str, progress: Progress) -> Path:
        self.fetch([name], progress)
        return self.root / name

    @abstractmethod
    def fetch(self, names: Sequence[str], progress: Progress) -> None: ...

    @abstractmethod
    def _fingerprint(self, model: Found) -> str: ...


class LocalSource(Source):
    def __init__(self, path: Path, settings: EngineSettings, formats: Collection[str]) -> None:
        if settings.revision:
            raise ModelError(f"revision '{settings.revision}' is for hub models, and {path} is local.")
        # Not resolved: the hub's cache keeps files as links, which load only by the link's path.
        self.root = Path(os.path.abspath(path))  # noqa: PTH100
        variant = _subpath(settings.variant)
        if path.is_file():
            if variant:
                raise ModelError(f"variant '{variant}' is for folders, and {path} is a file.")
            self.root, variant = self.root.parent, path.name
        self._is_gguf = is_gguf(path) or (path.suffix == ".gguf" and path.is_file())
        if not (self.root / "tokenizer.json").exists() and (self.root.parent / "tokenizer.json").exists():
            self.root, variant = self.root.parent, Path(self.root.name, variant or "").as_posix()
        super().__init__(settings.model, variant, formats)
        self.files = list_folder(self.root, variant)

    def models(self) -> list[Found]:
        if not self._is_gguf:
            return super().models()
        first = parts_of(PurePosixPath(self._variant or ""))[0]  # Any part stands for the whole.
        if str(first) not in self.files:
            raise ModelError(f"{self.root / first} is missing. It is the first part of {self.name}.")
        return [Found(first, GGUF)]

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        pass

    def _fingerprint(self, model: Found) -> str:
        names = [*side_files(model, self.files), *weight_files(model, self.files)]
        with reraised_as(ModelError, f"Cannot read {self.name}"):
            stats = [(name, (self.root / name).stat()) for name in names]
        facts = [str(self.root), *((name, s.st_size, s.st_mtime_ns) for name, s in stats)]
        return hashlib.sha256(repr(facts).encode()).hexdigest()


class HubSource(Source):
    def __init__(self, repository: str, settings: EngineSettings, formats: Collection[str]) -> None:
        super().__init__(repository, _subpath(settings.variant), formats)
        self.root = Path(repository)
        snapshot = hub.cached_snapshot(repository, settings.revision)
        self._wanted_revision, self._has_root = settings.revision, snapshot is not None
        if snapshot:
            self.root, self.revision, self.files = snapshot, snapshot.name, list_folder(snapshot, None)
        if not snapshot or not self._snapshot_is_enough():
            try:
                self.revision, self.files = hub.list_files(repository, self.revision or settings.revision)
            except ModelError:
                if not snapshot or not find_models(self.files, self._variant, formats):
                    raise

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        for name in names:
            if not self._has_root:
                # By the branch's or tag's name, so that the next load finds it without the network.
                self.root = hub.download(self.name, name, self._wanted_revision, progress)
                self.revision, self._has_root = self.root.name, True
            elif not (self.root / name).exists():
                hub.download(self.name, name, self.revision, progress)

    def _fingerprint(self, model: Found) -> str:
        return f"{self.name}@{self.revision}/{model.main}"

    def _snapshot_is_enough(self) -> bool:
        """Whether the network can stay untouched."""
        models = find_models(self.files, self._variant, self._formats)
        # Unless named, a cached subfolder or GGUF file may be one of several that the repository holds.
        named = [x for x in models if self._variant or (len(x.main.parts) == 1 and x.format != GGUF)]
        return any(is_complete(model, self.files) for model in named)


def open_source(settings: EngineSettings, formats: Collection[str]) -> Source:
    """`formats` are the file extensions of single-file formats that installed backends load."""
    name = settings.model
    if name[:5].upper() == "HF://":
        return _open_repository(name[5:], settings, formats)
    path = os.path.expanduser(name)  # noqa: PTH111 - These never raise, unlike Path's.
    if os.path.exists(path):  # noqa: PTH110
        return LocalSource(Path(path), settings, formats)
    if not _HUB_ID.fullmatch(tagged[1] if (tagged := _TAGGED.fullmatch(name)) else name):
        raise ModelError(
            f"The model '{name}' is neither a file, a folder, nor a hub id such as 'owner/name'."
        )
    return _open_repository(name, settings, formats)


def _open_repository(name: str, settings: EngineSettings, formats: Collection[str]) -> Source:
    if not (tagged := _TAGGED.fullmatch(name)):
        return HubSource(name, settings, formats)
    if settings.variant:
        raise ModelError(f"{name} names a file already, so variant '{settings.variant}' cannot be set too.")
    return HubSource(tagged[1], attrs.evolve(settings, variant=tagged[2]), formats)


def _subpath(variant: str | None) -> str | None:
    return variant.replace("\\", "/").strip("/") if variant else None


def list_folder(root: Path, variant: str | None) -> set[str]:
    """The files under `root`, skipping subfolders that are hidden or off the way to `variant`."""
    wanted = Path(variant or ".")
    files: set[str] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder).relative_to(root)
        files.update((here / name).as_posix() for name in names)
        subfolders[:] = [
            name
            for name in subfolders
            if wanted.is_relative_to(here / name)
            or (here.is_relative_to(wanted) and name[0] != "." and len(here.parts) < _DEEPEST_SUBFOLDER)
        ]
        if len(files) > _MOST_FILES:
            raise ModelError(f"{root} holds over {_MOST_FILES} files. Name the model's own folder.")
    return files
