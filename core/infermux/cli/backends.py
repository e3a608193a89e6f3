import json
from typing import Any

import attrs

from infermux.cli.flags import JsonFlag, with_settings
from infermux.contract.errors import InfermuxError
from infermux.loading.config import Config
from infermux.loading.load import backend_options
from infermux.loading.registry import Registry
from infermux.loading.selection import Selection, first_that_runs


@with_settings
def backends(*, config: Config, as_json: JsonFlag = False) -> None:
    """Show every backend's state, devices and remedy, and what the config picks."""
    registry = Registry.installed()
    backend_options(config, registry)
    statuses = [registry.status(name) for name in registry.names]
    pick: dict[str, Any]
    try:
        pick = first_that_runs(config, registry, _described)
    except InfermuxError as error:
        pick = {"error": str(error)}
    if as_json:
        listed = [attrs.asdict(status) for status in statuses]
        file = config.file and str(config.file)
        plugins = {"added_families": registry.added_families, "notices": registry.notices}
        print(
            json.dumps({"backends": listed, **plugins, "config": file, "selected": pick}, ensure_ascii=False)
        )
        return
    for status in statuses:
        print(status)
        for device in status.devices:
            print(f"  {device.name:8} {device.description}{' (emulated)' if device.emulated else ''}")
        for line in status.notes:
            print(f"  {line}")
    for model_type, plugin in registry.added_families.items():
        print(f"The plugin '{plugin}' adds the model type {model_type}.")
    for notice in registry.notices:
        print(f"warning: {notice}")
    print(f"\nConfig file: {config.file or 'none'}")
    if "error" in pick:
        print(f"Picks nothing: {pick['error']}")
        return
    for skipped in pick["skipped"]:
        print(f"Skips {skipped}")
    print(f"Picks {pick['backend']} on {pick['device']} for {pick['model']}. {pick['reason']}")


def _described(selection: Selection) -> dict[str, Any]:
    return {
        "backend": selection.backend.name,
        "device": selection.device.name,
        "model": selection.settings.model,
        "reason": selection.reason,
        "skipped": selection.skipped,
    }
