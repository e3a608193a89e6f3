"""Lets OpenVINO read an ONNX file from the hub's cache, whose weights are links to another folder."""

import os
import shutil
from pathlib import Path

from infermux.plugin import LoadRequest


def without_symlinks(request: LoadRequest, path: Path) -> Path:
    """The same graph, in a folder where OpenVINO does not refuse its weights as lying outside.

    Other links stay refused: a graph from a stranger must not read any file that it likes.
    """
    if not path.is_symlink():
        return path
    weights = _external_data(path)
    from_hub = request.model.revision or all(w.resolve().parent == path.resolve().parent for w in weights)
    if not weights or not from_hub:
        return path

    def build(folder: Path) -> None:
        for file in (path, *weights):
            try:
                os.link(file.resolve(), folder / file.name)
            except OSError:  # Another disk.
                shutil.copyfile(file, folder / file.name)

    model = request.model
    key = {
        "model": model.name if model.revision else str(model.path.parent),
        "fingerprint": model.fingerprint,
        "backend": request.backend,
        "linked": str(path),
    }
    return request.store.get_or_build(key, build) / path.name


def _external_data(path: Path) -> list[Path]:
    """By name, as they were downloaded, since parsing a graph of 2 GB only for this would be slow."""
    patterns = (f"{path.name}?*", "*.data", "*.pb")
    files = (file for file in path.parent.iterdir() if any(map(file.match, patterns)))
    return sorted(file for file in files if file.is_symlink() and file.suffix != ".json")
