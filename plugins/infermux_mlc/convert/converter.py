"""Converts a checkpoint to an MLC folder, once. It holds weights and a program, and no native code."""

import json
from pathlib import Path

import attrs

from infermux.plugin import (
    DENSE_OPERATIONS,
    Architecture,
    LoadRequest,
    UnsupportedFeatureError,
    convert_checkpoint,
)
from infermux_mlc.convert.cpu_operations import CpuRecorder
from infermux_mlc.convert.matrices import Matrices, Write
from infermux_mlc.convert.operations import Recorder
from infermux_mlc.format.folder import CONFIG_FILE, FORMAT_VERSION, OUR_KEY
from infermux_mlc.format.program import Format, Layout, Program
from infermux_mlc.format.shards import ShardWriter


def convert(request: LoadRequest, *, in_panels: bool = True) -> Path:
    weights = request.weights
    layout: Layout = "cpu" if request.device.kind == "cpu" else "gpu"
    in_panels &= layout == "cpu"

    def write(architecture: Architecture, folder: Path) -> None:
        shards = ShardWriter(folder)
        program = record(architecture, weights, layout, shards.write, in_panels=in_panels)
        shards.finish()
        config = {
            "quantization": weights,
            "vocab_size": architecture.vocab_size,
            "context_window_size": architecture.max_positions,
            OUR_KEY: {"version": FORMAT_VERSION, "program": attrs.asdict(program)},
        }
        (folder / CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")

    return convert_checkpoint(request, {"weights": weights, "panels": str(in_panels)}, write)


def record(
    architecture: Architecture, weights: Format, layout: Layout, write: Write, *, in_panels: bool
) -> Program:
    if layout == "gpu" and (lacking := sorted(architecture.operations - DENSE_OPERATIONS)):
        raise _only_on_the_cpu(f"the operations {', '.join(lacking)}")
    matrices = Matrices(weights, layout, write, in_panels=in_panels, vocab_size=architecture.vocab_size)
    recorder = (CpuRecorder if layout == "cpu" else Recorder)(matrices, write)
    architecture.build(recorder)
    if layout == "gpu" and any(node.heads for node in recorder.nodes):
        raise _only_on_the_cpu("layers that differ in their attention heads")
    return recorder.program(layout)


def _only_on_the_cpu(needed: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"This model needs {needed}, which mlc has only on the CPU. Use device='cpu', or another backend."
    )
