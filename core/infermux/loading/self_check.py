"""Checks a GPU or an NPU once, before its first use, unless its backend has been proven on such hardware."""

import hashlib
import json
import warnings
from contextlib import suppress

import attrs

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import DeviceUnavailableError
from infermux.contract.fields import normal_key
from infermux.loading.checkup import Purpose, package_versions, run_checkup
from infermux.models.layout import CHECKPOINT
from infermux.models.store import ModelStore

_STAGE = "check the device"


def require_right_answers(request: LoadRequest, purpose: Purpose) -> None:
    """A pass is remembered until the device, a runtime or a setting that chooses kernels changes."""
    device, given = request.device, request.settings
    if device.kind == "cpu" or device.proven or not given.self_check:
        return
    backend = normal_key(request.backend)
    options = {name: value for name, value in attrs.asdict(request.options).items() if value is not None}
    settings = {
        "backend": backend,
        "device": device.name,
        "allow_emulation": True,
        "backends": {backend: options},
    }
    model_type = None
    if purpose != "graph":
        settings["weights"] = given.weights
    if purpose == "chat":
        settings |= {"activation_data_type": given.activation_data_type, "kv_cache_type": given.kv_cache_type}
        if request.model.format == CHECKPOINT:
            model_type = request.model.read_json("config.json").get("model_type")
    key = json.dumps([settings, purpose, model_type, device.description, package_versions()], default=str)
    record = ModelStore(given.cache_dir).root / "checked" / hashlib.sha256(key.encode()).hexdigest()[:24]
    with suppress(OSError):
        if record.exists():
            return
    request.progress(_STAGE, 0, 1)
    findings = run_checkup(settings | {"threads": request.threads}, purpose, model_type)
    request.progress(_STAGE, 1, 1)
    where = f"{request.backend} on {device.name}"
    if wrong := next((finding for finding in findings if finding.outcome == "wrong"), None):
        raise DeviceUnavailableError(
            f"{where} gives wrong results on this machine, so it is not used. In its self-check, "
            f"{wrong.detail} Choose another device or another type of weights, and please report what "
            "`infermux doctor` prints. self_check=false uses it all the same."
        )
    if failed := next((finding for finding in findings if finding.outcome == "error"), None):
        warnings.warn(
            f"The self-check of {where} could not run, so it is unchecked. {failed.detail}", stacklevel=2
        )
        return
    with suppress(OSError):  # The cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(key, encoding="utf-8")
