import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from infermux.cli.flags import ModelArgument, with_model_argument
from infermux.cli.terminal import note, progress_display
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
    library_for: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Add mlc's library for such machines, as in x86-64-v3 or native."),
    ] = None,
) -> None:
    """Convert a checkpoint ahead of time, and print the folder that holds it."""
    if output is not None and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} already holds something. Give --output a new or empty folder.")
    if library_for and output is None:
        raise ConfigError("--library-for puts a library into the folder of --output. Name that folder.")
    registry = Registry.installed()
    with progress_display() as progress:
        libraries = load.compile_libraries(config, registry, library_for, progress) if library_for else {}
        # A folder is for other machines, so its format does not follow this one's speeds.
        folder, vision = load.convert(config, registry, progress, by_speed=output is None or bool(libraries))
    shipped = {Path("lib", machine + path.suffix): path for machine, path in libraries.items()}
    if output is not None:
        with reraised_as(ModelError, f"Cannot write {output}"):
            _copy_whole(folder, vision, shipped, output.resolve())
        for library in shipped:
            note(f"To use {output / library}, name it as model_lib under [backends.mlc].")
    print(output or folder)


def _copy_whole(source: Path, vision: Path | None, libraries: dict[Path, Path], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".infermux-", dir=target.parent) as aside:
        copy = shutil.copytree(source, Path(aside, "model"), ignore=_ONLY_FOR_THE_CACHE)
        if vision is not None:
            shutil.copytree(vision, Path(copy, SHIPPED_FOLDER), ignore=_ONLY_FOR_THE_CACHE)
        for name, library in libraries.items():
            (copy / name).parent.mkdir(exist_ok=True)
            shutil.copy(library, copy / name)
        if target.exists():
            target.rmdir()
        Path(copy).rename(target)
