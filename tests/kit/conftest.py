import json
import os
from pathlib import Path

import pytest

PLUGINS = Path(__file__).with_name("plugins")


@pytest.fixture
def with_plugins():
    """The variables under which the backends in `plugins/` are installed."""
    return lambda fault="": {
        "PYTHONPATH": os.pathsep.join([str(PLUGINS), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "FAULT": fault,
        "OPENBLAS_NUM_THREADS": 1,
    }


@pytest.fixture
def conform(cli, with_plugins, tmp_path):
    """Gives the report's clauses by number, and what was printed. The whole report is its `report`."""
    (tmp_path / "lean.toml").write_text("threads = 1")

    def run(name, *clauses, flags=(), fault="", fails=False):
        arguments = [*(f"--clause={clause}" for clause in clauses), *flags, "--report", "out.json"]
        arguments += ["--config", "lean.toml"] if clauses else []
        done = cli("conformance", name, *arguments, env=with_plugins(fault), fails=fails)
        run.report = json.loads((tmp_path / "out.json").read_bytes())
        assert run.report["passed"] != fails
        return {entry["clause"]: entry for entry in run.report["clauses"]}, done.stdout + done.stderr

    return run
