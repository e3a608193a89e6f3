"""What an MLC folder says about its model, whether mlc-llm wrote it or we did."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import cattrs

from infermux.plugin import ModelError, UnsupportedFeatureError
from infermux_mlc.format.program import Program
from infermux_mlc.format.shards import Record, read_index

CONFIG_FILE = "mlc-chat-config.json"
#: Where the config of a folder that we converted holds its program.
OUR_KEY = "infermux"
#: Raise this whenever an earlier release could not read the programs or packed weights. 2 had no panels.
FORMAT_VERSION = 3
_OLDEST_VERSION = 2

# As in q4f16_1: the weights' bits (0 for as they are), then the type of all else.
_QUANTIZATION = re.compile(r"q(\d)(b?f)(16|32)")


@attrs.frozen(kw_only=True)
class Folder:
    path: Path
    config: Mapping[str, Any]
    records: Mapping[str, Record]
    #: Only where we converted it.
    program: Program | None
    #: Spelt as the settings are.
    weights: str
    #: The type of the values between layers, and of the KV cache.
    dtype: str
    window: int | None
    layers: int
    #: One token's keys and values, in one layer.
    layer_bytes_per_token: int


def read_folder(path: Path) -> Folder:
    records = read_index(path)
    try:
        config = json.loads((path / CONFIG_FILE).read_bytes())
        program = _program(path, config[OUR_KEY]) if OUR_KEY in config else None
        weights, dtype = (config["quantization"], "float32") if program else _types(config["quantization"])
        if program:
            layers, width = program.layers, program.heads.keys * program.heads.size
        else:
            layers, width = _count_layers(records), _key_width(config["model_config"])
        window = int(config.get("context_window_size", -1))
    except (ValueError, KeyError, TypeError, cattrs.BaseValidationError) as error:
        raise ModelError(
            f"mlc cannot read {path / CONFIG_FILE}: {error!r}. Download or convert the model again."
        ) from error
    for split in ("tensor_parallel_shards", "pipeline_parallel_stages"):
        if config.get(split, 1) != 1:
            raise UnsupportedFeatureError(
                f"{path} has {split} = {config[split]}, and the mlc backend runs on one device. "
                "Run mlc_llm gen_config again without that option."
            )
    return Folder(
        path=path,
        config=config,
        records=records,
        program=program,
        weights=weights,
        dtype=dtype,
        window=window if window > 0 else None,
        layers=layers,
        layer_bytes_per_token=2 * width * (4 if dtype == "float32" else 2),
    )


def _program(path: Path, ours: Mapping[str, Any]) -> Program:
    if ours["version"] not in range(_OLDEST_VERSION, FORMAT_VERSION + 1):
        raise ModelError(
            f"{path} is in version {ours['version']} of the mlc backend's format, and this infermux reads "
            f"versions {_OLDEST_VERSION} to {FORMAT_VERSION}. Convert the checkpoint again."
        )
    return cattrs.structure(ours["program"], Program)


def _types(quantization: str) -> tuple[str, str]:
    if not (parts := _QUANTIZATION.match(quantization)):
        return quantization, "float16"  # The float8 schemes.
    dtype = f"{parts[2]}loat{parts[3]}"
    return dtype if parts[1] == "0" else f"int{parts[1]}", dtype


def _count_layers(names: Collection[str]) -> int:
    """From names such as `model.layers.7.mlp`, since each architecture's config has its own word for it."""
    return 1 + max(int(number) for name in names for number in re.findall(r"\.(\d+)\.", name)[:1])


def _key_width(model: Mapping[str, Any]) -> int:
    model = {**model, **(model.get("text_config") or {})}
    if model.get("num_key_value_heads", 0) > 0 and model.get("head_dim", 0) > 0:
        return int(model["num_key_value_heads"] * model["head_dim"])
    return int(model.get("n_embd") or model["hidden_size"])
