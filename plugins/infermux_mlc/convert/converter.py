"""Converts a checkpoint to an MLC folder, once. It holds weights and a program, and no native code."""

import json
from pathlib import Path

import attrs

from infermux.plugin import Architecture, LoadRequest, convert_checkpoint
from infermux_mlc.convert.operations import record
from infermux_mlc.format.folder import CONFIG_FILE, FORMAT_VERSION, OUR_KEY
from infermux_mlc.format.program import Layout
from infermux_mlc.format.shards import ShardWriter


def convert(request: LoadRequest) -> Path:
    weights = request.weights
    layout: Layout = "cpu" if request.device.kind == "cpu" else "gpu"

    def write(architecture: Architecture, folder: Path) -> None:
        shards = ShardWriter(folder)
        program = record(architecture, weights, layout, shards.write)
        shards.finish()
        config = {
            "quantization": weights,
            "vocab_size": architecture.vocab_size,
            "context_window_size": architecture.max_positions,
            OUR_KEY: {"version": FORMAT_VERSION, "program": attrs.asdict(program)},
        }
        (folder / CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")

    return convert_checkpoint(request, {"weights": weights}, write)
