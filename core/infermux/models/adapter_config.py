"""What PEFT's `adapter_config.json` says about each module. The matching rules are peft's own."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infermux.contract.errors import ModelError, UnsupportedFeatureError
from infermux.contract.files import read_json

_HANDLED = {
    "alpha_pattern",
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "r",
    "rank_pattern",
    "target_modules",
    "use_rslora",
}
# These matter only in training, or only with a key that is refused. peft overrules `fan_in_fan_out`.
_HARMLESS = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
}
# The other ways to initialise, such as PiSSA, also rewrite the base model's weights.
_ALLOWED = {
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "peft_type": ("LORA",),
}


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._config = config = read_json(path)
        if "peft_type" not in config:
            raise ModelError(f"{path} has no peft_type, so it is not the config of a PEFT adapter.")
        # An unknown key that is set is refused too: a newer peft may compute something else by it.
        for key in ("peft_type", *config):
            value = config[key]
            if value and key not in _HANDLED | _HARMLESS and value not in _ALLOWED.get(key, ()):
                raise UnsupportedFeatureError(
                    f"{key} = {value!r} in {path} is not supported. Merge the adapter into its model with "
                    "peft's merge_and_unload(), and load the result. If the key changes nothing, delete it."
                )
        self.base_model = config.get("base_model_name_or_path") or "an unnamed model"

    def targets(self, module: str) -> bool:
        targets = self._config["target_modules"]
        if _names(self._config.get("exclude_modules") or (), module):
            return False
        if isinstance(targets, str):
            return targets == "all-linear" or _names(targets, module)
        layers = self._config.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        in_layers = not layers or any(f".layers.{index}." in module for index in layers)
        return module in targets or (in_layers and _names(targets, module))

    def rank(self, module: str) -> int:
        rank = _patterned(self._config.get("rank_pattern"), module, self._config.get("r", 8))
        if not isinstance(rank, int):
            raise ModelError(f"r or rank_pattern in {self._path} gives {rank!r}, not a whole number.")
        return rank

    def scale(self, module: str) -> float:
        alpha = _patterned(self._config.get("alpha_pattern"), module, self._config.get("lora_alpha", 8))
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise ModelError(f"lora_alpha or alpha_pattern in {self._path} gives {alpha!r}, not a number.")
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _names(names: Any, module: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _patterned(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    matches = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matches, default)
