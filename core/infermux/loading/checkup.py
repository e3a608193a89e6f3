"""Compares a device with the `reference` backend on tiny seeded models, in a process of its own.

A faulty driver may crash or hang, and a runtime may never give a GPU's memory back.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import attrs

#: What a model of one kind needs, or everything.
Purpose = Literal["chat", "graph", "encoder", "all"]
_PACKAGES = (
    "infermux",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-ep-webgpu",
    "openvino",
    "apache-tvm",
    "llama-cpp-python",
)
_MOST_SECONDS = 900
# Plenty for these models. Some runtimes allocate it all at once.
_KV_CACHE_BYTES = 2**27


@attrs.frozen(kw_only=True)
class Finding:
    check: str
    #: `skipped` where the backend refuses the model or lacks the feature, and `error` where it failed to run.
    outcome: Literal["passed", "wrong", "error", "skipped"] = "error"
    detail: str = ""


def run_checkup(
    settings: Mapping[str, Any], purpose: Purpose, model_type: str | None = None
) -> list[Finding]:
    """`settings` name the backend and the device. With `model_type`, that family is checked too."""
    order = {"settings": {"kv_cache_bytes": _KV_CACHE_BYTES, **settings}, "purpose": purpose}
    with tempfile.TemporaryDirectory(prefix="infermux-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        text = json.dumps(order | {"model_type": model_type}, default=os.path.abspath)
        (folder / "order.json").write_text(text, encoding="utf-8")
        (results := folder / "findings.jsonl").touch()
        ending = _run_in(folder)
        lines = map(json.loads, results.read_text(encoding="utf-8").splitlines())
        latest = {line["check"]: Finding(**{"detail": ending} | line) for line in lines}
    findings = list(latest.values())
    if ending and not (findings and findings[-1].detail == ending):
        findings.append(Finding(check="starting and ending", detail=ending))
    return findings


def package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _run_in(folder: Path) -> str:
    """Says how the process ended, if badly."""
    (config := folder / "empty.toml").touch()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("INFERMUX_")}
    variables |= {
        "INFERMUX_CONFIG": str(config),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "infermux_conformance.checkup", folder],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=variables,
            timeout=_MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"It had not ended after {_MOST_SECONDS // 60} minutes."
    except OSError as error:
        return f"The process did not start: {error}"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"The process ended with status {done.returncode}. {last_words}".strip() if done.returncode else ""
