import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from infermux.cli.flags import ModelArgument, with_model_argument
from infermux.cli.terminal import progress_display
from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.loading import load
from infermux.loading.config import Config
from infermux.loading.registry import Registry
from infermux.models.vision import SHIPPED_FOLDER

_ONLY_FOR_THE_CACHE = shutil.ignore_patterns("infermux-*.json")


@with_model_argument
def convert(
    name: ModelArgument = None,
    *,
    config: Config,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new folder to ship, which loads without a network."),
    ] = None,
) -> None:
    """Convert a checkpoint ahead of time, and print the folder that holds it."""
    if output is not None and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} already holds something. Give --output a new or empty folder.")
    with progress_display() as progress:
        folder, vision = load.convert(config, Registry.installed(), progress)
    if output is not None:
        with reraised_as(ModelError, f"Cannot write {output}"):
            _copy_whole(folder, vision, output.resolve())
    print(output or folder)


def _copy_whole(source: Path, vision: Path | None, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".infermux-", dir=target.parent) as aside:
        copy = shutil.copytree(source, Path(aside, "model"), ignore=_ONLY_FOR_THE_CACHE)
        if vision is not None:
            shutil.copytree(vision, Path(copy, SHIPPED_FOLDER), ignore=_ONLY_FOR_THE_CACHE)
        if target.exists():
            target.rmdir()
        Path(copy).rename(target)
