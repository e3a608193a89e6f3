"""Reads PEFT's LoRA folders into the matrices that an engine's `Linear`s take."""

import hashlib
import os
import re
import threading
import weakref
from pathlib import Path

import numpy as np

from infermux.contract.backend import LoadRequest
from infermux.contract.decoder import Adapter
from infermux.contract.errors import ModelError, UnsupportedFeatureError, reraised_as
from infermux.contract.model.family import LanguageModel
from infermux.contract.model.graph import Project
from infermux.contract.protocols import Floats
from infermux.models.adapter_config import AdapterConfig
from infermux.models.checkpoint import Checkpoint
from infermux.models.conversion import read_graph, require_checkpoint_for_lora
from infermux.models.graph.weights import stored_names

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
_IN_A_LAYER = re.compile(r"\.\d+\.")
# What float16 holds, and far above any trained adapter. An overflow would spoil a whole batch.
_LARGEST = 65504


class AdapterReader:
    """One engine's adapters. Folders with the same contents give one object while it is in use."""

    def __init__(self, request: LoadRequest) -> None:
        require_checkpoint_for_lora(request)
        self._request = request
        self._model = request.model
        self._ranks = request.settings.supported_lora_ranks
        self._lock = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self._latest: Adapter | None = None  # Kept, as short sessions often follow each other.
        self._hashed: dict[Path, tuple[object, bytes]] = {}

    def read(self, path: str | os.PathLike[str]) -> Adapter:
        """`path` is the folder, or either file in it."""
        folder = _find_folder(Path(path).expanduser())
        with self._lock:
            digest = self._digest(folder)
            self._in_use[digest] = self._latest = self._in_use.get(digest) or self._load(folder, digest)
            return self._latest

    def _digest(self, folder: Path) -> str:
        """Of both files. The weights are read again only if their file has changed."""
        with reraised_as(ModelError, f"Cannot read the adapter {folder}"):
            status = (folder / _WEIGHTS).stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if self._hashed.get(folder, (None,))[0] != version:
                with (folder / _WEIGHTS).open("rb") as file:
                    self._hashed[folder] = version, hashlib.file_digest(file, "sha256").digest()
            return hashlib.sha256((folder / _CONFIG).read_bytes() + self._hashed[folder][1]).hexdigest()

    def _load(self, folder: Path, digest: str) -> Adapter:
        config, weights = AdapterConfig(folder / _CONFIG), Checkpoint(folder / _WEIGHTS, config=_CONFIG)
        graph = read_graph(self._request) if self._ranks else None
        with reraised_as(ModelError, f"{folder / _CONFIG} is malformed"):
            if graph is None:
                raise UnsupportedFeatureError(
                    f"This engine takes no adapters. To use {folder}, load a checkpoint with "
                    f"supported_lora_ranks = [{config.rank('')}]."
                )
            operations = (value.operation for value in graph.logits.history())
            projections = [x for x in operations if isinstance(x, Project) and x.lora_rank]
            modules = self._match(folder, config, weights, graph, projections)
            with np.errstate(over="ignore", invalid="ignore"):
                matrices = {p.matrix_name: self._stack(p, modules, config, weights) for p in projections}
        for name, pair in matrices.items():
            down, up = (float(np.abs(matrix).max(initial=0)) for matrix in pair)
            if not all(size <= _LARGEST for size in (down, up, down * up)):
                raise ModelError(
                    f"{folder} would overflow: for {name}, lora_A reaches {down:.3g} and the scaled lora_B "
                    f"{up:.3g}. Check lora_alpha in {_CONFIG}, and whether the training diverged."
                )
        return Adapter(digest=digest, matrices=matrices)

    def _match(
        self,
        folder: Path,
        config: AdapterConfig,
        weights: Checkpoint,
        graph: LanguageModel,
        projections: list[Project],
    ) -> dict[str, str]:
        """The adapter's name for each module that it changes, once all are known to fit."""

        def foreign(cause: str) -> ModelError:
            return ModelError(
                f"{folder} was made for {config.base_model}, and does not fit {self._model.name}: {cause}."
            )

        shapes = {module.name: (module.outputs, module.inputs) for p in projections for module in p.modules}
        known = {stored: name for name in shapes for stored in stored_names(name, graph.stored_as)}
        modules = {}
        for tensor in weights.shapes:
            match = _TENSOR.fullmatch(tensor)
            if not match or not _IN_A_LAYER.search(tensor):
                raise UnsupportedFeatureError(
                    f"{folder} changes {tensor}, but target_modules may name only the layers' projections. "
                    "Merge the adapter into its model with peft's merge_and_unload(), and load the result."
                )
            modules[known.get(match["module"], match["module"])] = match["module"]
        if not modules:
            raise ModelError(f"{folder / _WEIGHTS} holds no tensors.")
        for module, own in modules.items():
            if module not in shapes:
                raise foreign(f"this text model has no {module}")
            if not config.targets(own):
                raise ModelError(f"{folder} holds weights for {own}, which its target_modules leave out.")
            rank, (outputs, inputs) = config.rank(own), shapes[module]
            down, up = (weights.shapes.get(name) for name in _tensor_names(own))
            if down and up and (up[:1], down[1:]) != ((outputs,), (inputs,)):
                raise foreign(f"its {module} is {[*up[:1], *down[1:]]}, not {[outputs, inputs]}")
            if rank not in self._ranks:
                raise UnsupportedFeatureError(
                    f"{folder} has rank {rank} (in {own}), but supported_lora_ranks = {list(self._ranks)}. "
                    f"Load the engine with {rank} among them."
                )
        absent = (stored for stored, name in known.items() if name not in modules)
        if missing := next(filter(config.targets, absent), None):
            raise foreign(f"it has no weights for {missing}")
        return modules

    def _stack(
        self, projection: Project, modules: dict[str, str], config: AdapterConfig, weights: Checkpoint
    ) -> tuple[Floats, Floats]:
        """Each module has its own rows of `down`, and its own block on the diagonal of `up`."""
        total, (outputs, inputs) = projection.lora_rank or 0, projection.shape
        down, up = np.zeros((total, inputs), np.float32), np.zeros((outputs, total), np.float32)
        row = used = 0
        for module in projection.modules:
            if own := modules.get(module.name):
                rank, (a, b) = config.rank(own), _tensor_names(own)
                down[used : used + rank] = weights.tensor(a, (rank, inputs))
                scaled = weights.tensor(b, (module.outputs, rank)) * np.float32(
                    config.scale(own) * module.gain
                )
                up[row : row + module.outputs, used : used + rank] = scaled
                used += rank
            row += module.outputs
        return down, up


def _tensor_names(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _find_folder(path: Path) -> Path:
    folder = path.parent if path.name in (_CONFIG, _WEIGHTS) else path
    with reraised_as(ModelError, f"Cannot read the adapter {path}"):
        if missing := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
            pickled = (folder / "adapter_model.bin").is_file()
            raise ModelError(
                f"{path} is not a folder with {' and '.join(missing)}, as peft's save_pretrained() writes it."
                + (" Its adapter_model.bin could hold code, and is not read." if pickled else "")
            )
    return folder
