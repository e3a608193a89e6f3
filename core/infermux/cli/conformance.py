import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from infermux.contract.errors import UnsupportedFeatureError

_SUITE = "infermux_conformance"
#: By the module that each provides.
_PACKAGES = {"pytest": "pytest", "hypothesis": "hypothesis", "PIL": "pillow"}


def conformance(
    name: Annotated[str, typer.Argument(help="The backend.")],
    *,
    device: Annotated[str | None, typer.Option(help="Default: the backend's first.")] = None,
    allow_emulation: Annotated[
        bool, typer.Option("--allow-emulation", help="Accept an emulated device.")
    ] = False,
    model: Annotated[
        Path | None,
        typer.Option(
            help="The suite's checkpoint in the backend's format; see `python -m infermux_conformance`."
        ),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file with the backend's own options.")] = None,
    clause: Annotated[
        list[str] | None, typer.Option(help="Run only this clause, or all of this letter; may be repeated.")
    ] = None,
    family: Annotated[
        str | None, typer.Option(help="Use this family, such as qwen3.5-moe, for the suite's model.")
    ] = None,
    exit_first: Annotated[
        bool, typer.Option("--exit-first", "-x", help="Stop at the first failure.")
    ] = False,
    known_failures: Annotated[Path | None, typer.Option(help="A file with one clause a line.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write each clause's outcome as JSON.")] = None,
) -> None:
    """Check a backend against every clause of the contract, offline."""
    if missing := [package for module, package in _PACKAGES.items() if not importlib.util.find_spec(module)]:
        raise UnsupportedFeatureError(
            f"The suite needs the conformance extra. Run: pip install {' '.join(missing)}"
        )
    paths = {"model": model, "config": config, "known-failures": known_failures, "report": report}
    options = [f"--infermux-backend={name}", *(f"--infermux-clause={number}" for number in clause or ())]
    options += [f"--infermux-{key}={path.absolute()}" for key, path in paths.items() if path]
    options += [f"--infermux-device={device}"] if device else []
    options += [f"--infermux-family={family}"] if family else []
    options += ["--exitfirst"] if exit_first else []
    options += ["--infermux-allow-emulation"] if allow_emulation else []
    # In an empty folder with empty settings, so that no project's own pytest set-up takes part.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        # By default pytest puts the suite's folder, which is site-packages, ahead of PYTHONPATH.
        pytest = [sys.executable, "-m", "pytest", "--import-mode=append"]
        command = [*pytest, "-c", "pytest.ini", "-q", "--tb=short", "-rN", "--pyargs", _SUITE]
        raise typer.Exit(subprocess.run([*command, *options], cwd=folder, check=False).returncode)
