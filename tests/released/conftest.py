"""The first release, from the repository's history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE = "1881125"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Its source tree."""
    done = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    assert not done.returncode, f"These tests need the commit {RELEASE}: run `git fetch --unshallow`."
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """`install(folder, name=module, ...)` makes plugins of the modules in `folder`, as pip would."""
    with pytest.MonkeyPatch.context() as patch:

        def install(folder, **modules):
            name = "_".join(modules.values())
            (info := tmp_path_factory.mktemp("site") / f"{name}-1.dist-info").mkdir()
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            points = [f"{point} = {module}" for point, module in modules.items()]
            (info / "entry_points.txt").write_text("\n".join(["[infermux]", *points]))
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)  # For their own processes.
            patch.syspath_prepend(info.parent)

        yield install
