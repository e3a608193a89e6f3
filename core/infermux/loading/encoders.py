"""Fetches what an embedder or a reranker has besides its weights, and refuses early one that cannot run."""

from pathlib import PurePosixPath

from infermux.contract.backend import Catalog
from infermux.contract.errors import ModelError
from infermux.contract.protocols import Progress
from infermux.models.encoders import folder
from infermux.models.encoders.describing import describe_encoder
from infermux.models.layout import CHECKPOINT, Found
from infermux.models.sources import Source

_MODULE_FILES = ("config.json", "model.safetensors")


def fetch_modules(source: Source, model: Found, catalog: Catalog, progress: Progress) -> None:
    """The model's side files are there already."""
    described = source.describe(model)
    for name in ("config.json", "tokenizer.json"):
        if described.find(name) is None:
            raise ModelError(
                f"{source.name} has no {name} beside its weights. Load it and save it again with a current "
                "release of sentence-transformers."
            )
    wanted = [
        folder.nearest(name, model, source.files) for name in (folder.SETTINGS, *folder.TRANSFORMER_SETTINGS)
    ]
    if listing := folder.nearest(folder.MODULES, model, source.files):
        modules, top = folder.read_modules(source.local(listing, progress)), PurePosixPath(listing).parent
        folder.require_handled_modules(source.name, modules)
        wanted += [str(top / module.folder / name) for module in modules[1:] for name in _MODULE_FILES]
    if model.format == CHECKPOINT:
        describe_encoder(source.name, described.read_json("config.json"), catalog)
    source.fetch([name for name in wanted if name and name in source.files], progress)
