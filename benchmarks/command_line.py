"""Runs the `infermux` command in a process of its own. A keyword becomes a flag."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path


def convert(model: str, **flags: object) -> Path:
    """The folder of the model, converted for the CPU."""
    command = infermux_command("convert", model, device="cpu", **flags)
    return Path(subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip())


def peak_megabytes(*words: object, environment: Mapping[str, str] = os.environ, **flags: object) -> float:
    """The child's peak starts from this process's, so call this before loading anything large."""
    command, to_standard_error = infermux_command(*words, **flags), [(os.POSIX_SPAWN_DUP2, 2, 1)]
    child = os.posix_spawn(sys.executable, command, environment, file_actions=to_standard_error)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def infermux_command(*words: object, **flags: object) -> list[str]:
    options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", "infermux", *map(str, words), *options]
