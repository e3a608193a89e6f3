import json
import platform
import sys
from pathlib import Path
from typing import Annotated, Any

import attrs
import psutil
import typer

from infermux.cli.flags import ConfigFlag, JsonFlag
from infermux.cli.terminal import harmless
from infermux.contract.backend import Device
from infermux.contract.errors import BackendUnavailableError, DeviceUnavailableError
from infermux.contract.fields import normal_key, suggest
from infermux.loading import machine
from infermux.loading.checkup import package_versions, run_checkup
from infermux.loading.config import read_config
from infermux.loading.load import backend_options
from infermux.loading.registry import Registry, State, Status

_REPORT_VERSION = 1


def doctor(
    *,
    backend: Annotated[str | None, typer.Option("--backend", "-b", help="Default: every one.")] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu, gpu or cuda:1. Default: every one.")
    ] = None,
    allow_emulation: Annotated[
        bool, typer.Option("--allow-emulation", help="Check emulated devices too.")
    ] = False,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check each backend and device against the reference, and print a report. It sends nothing."""
    registry = Registry.installed()
    options = backend_options(read_config(config, {}), registry)
    if backend and normal_key(backend) not in registry.names:
        raise BackendUnavailableError(
            f"No installed backend is named '{backend}'. {suggest(backend, registry.names)}"
        )
    names = [normal_key(backend)] if backend else [name for name in registry.names if name != "reference"]
    statuses = {name: registry.status(name) for name in names}
    chosen = [
        (name, each)
        for name, status in statuses.items()
        for each in status.devices
        if device in (None, each.name, each.kind) and (allow_emulation or not each.emulated)
    ]
    if (backend or device) and not chosen:
        listed = " ".join(map(_with_devices, statuses.values()))
        raise DeviceUnavailableError(f"There is no such device to check. {listed}")
    report: dict[str, Any] = {
        "version": _REPORT_VERSION,
        "machine": _machine(),
        "packages": package_versions(),
        "backends": [_with_devices(status) for status in statuses.values()] + registry.notices,
        "devices": [_examine(name, each, options[name]) for name, each in chosen],
    }
    outcomes = {finding["outcome"] for entry in report["devices"] for finding in entry["findings"]}
    is_broken = any(status.state is State.BROKEN for status in statuses.values())
    report["passed"] = not is_broken and outcomes.isdisjoint({"wrong", "error"})
    report = _without_home(report)
    print(json.dumps(report, ensure_ascii=False) if as_json else harmless(_markdown(report), sys.stdout))
    raise typer.Exit(0 if report["passed"] else 1)


def _examine(backend: str, device: Device, options: dict[str, Any]) -> dict[str, Any]:
    print(f"Checking {backend} on {device.name} ...", file=sys.stderr)
    settings = {
        "backend": backend,
        "device": device.name,
        "allow_emulation": True,
        "backends": {backend: options},
    }
    findings = [attrs.asdict(finding) for finding in run_checkup(settings, "all")]
    return {"backend": backend, "device": attrs.asdict(device), "findings": findings}


def _machine() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "threads": machine.default_threads(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    }


def _with_devices(status: Status) -> str:
    devices = [each.name + (" (emulated)" if each.emulated else "") for each in status.devices]
    return f"{status} Devices: {', '.join(devices)}." if devices else str(status)


def _without_home(value: Any) -> Any:
    """The report is meant to be made public, and the home folder's path holds the user's name."""
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_home, value))
    home = Path.home()
    return value.replace(str(home), "~") if isinstance(value, str) and home.name else value


def _markdown(report: dict[str, Any]) -> str:
    lines = ["## infermux doctor", ""]
    lines += [f"- {key}: {value}" for key, value in report["machine"].items()]
    lines += [f"- packages: {', '.join(map(' '.join, report['packages'].items()))}"]
    lines += [f"- {line}" for line in report["backends"]]
    for entry in report["devices"]:
        lines += ["", f"### {entry['backend']} on {entry['device']['name']}", ""]
        lines += [entry["device"]["description"], "", "| Check | Outcome | Detail |", "|---|---|---|"]
        for finding in entry["findings"]:
            detail = " ".join(finding["detail"].split()).replace("|", r"\|")
            lines.append(f"| {finding['check']} | {finding['outcome']} | {detail} |")
    return "\n".join([*lines, "", "No check failed." if report["passed"] else "**Something failed.**"])
