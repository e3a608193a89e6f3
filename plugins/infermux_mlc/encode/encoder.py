"""Converts and compiles an encoder once, and calls its kernels in turn on texts that lie end to end."""

import json
from pathlib import Path
from typing import Any

import attrs
import cattrs
import numpy as np
import tvm

from infermux.plugin import Encoder, EncoderArchitecture, Floats, LoadRequest, TextBatch, convert_encoder
from infermux_mlc.decode.library import in_main_memory
from infermux_mlc.devices.discovery import use_threads
from infermux_mlc.encode.building import library_for
from infermux_mlc.encode.operations import record_encoder
from infermux_mlc.encode.scratch import Scratch
from infermux_mlc.format.kernel_names import kernel_names
from infermux_mlc.format.program import BLOCK, Program
from infermux_mlc.format.shards import ShardWriter, read_index

_PROGRAM_FILE = "program.json"


class MLCEncoder(Encoder):
    batch_tokens = 512

    def __init__(self, request: LoadRequest) -> None:
        self.weights, folder = request.weights, _convert(request)
        self._program = program = cattrs.structure(json.loads((folder / _PROGRAM_FILE).read_bytes()), Program)
        self._library = tvm.runtime.load_module(str(library_for(request, program)))
        self._kernels = [self._library[name] if name else None for name in kernel_names(program)]
        records = read_index(folder)
        tensors = dict(zip(records, in_main_memory(list(records.values())), strict=True))
        self._parameters = [[tensors[part.name] for part in node.parameters("cpu")] for node in program.nodes]
        self._scratch = Scratch(program.nodes)
        self._threads: int | None = request.threads

    def encode(self, batch: TextBatch) -> Floats:
        if self._threads:  # Not before, since each calling thread has a pool of its own.
            use_threads(self._threads)
            self._threads = None
        count, share = len(batch.tokens), tvm.runtime.from_dlpack
        indices = {"position_embedding": batch.positions, "type_embedding": batch.types}
        tokens, positions, tiles = map(share, (batch.tokens, batch.positions, batch.tiles(BLOCK)))
        results, size = self._scratch.for_rows(count), self._program.heads.size
        for node, kernel, parameters, out in zip(
            self._program.nodes, self._kernels, self._parameters, results, strict=True
        ):
            inputs: list[Any] = [results[number].tensor for number in node.inputs]
            if kernel is None:
                table = np.from_dlpack(parameters[0]).reshape(-1, node.width)
                np.take(table, indices[node.operation], axis=0, out=out.array)
            elif node.operation == "embedding":
                kernel(tokens, *parameters, share(out.array))
            elif node.operation == "angles":
                kernel(positions, *parameters, out.tensor)
            elif node.operation == "rotate":
                qkv, rotated = (
                    share(x.array.reshape(count, -1, size)) for x in (results[node.inputs[0]], out)
                )
                kernel(qkv, inputs[1], *parameters, rotated)
            elif node.operation.endswith("self_attention"):
                kernel(*inputs, tiles, *parameters, out.tensor)
            else:
                kernel(*inputs, *parameters, out.tensor)
        return results[-1].array

    def close(self) -> None:
        del self._kernels, self._parameters, self._scratch, self._library


def _convert(request: LoadRequest) -> Path:
    def write(architecture: EncoderArchitecture, folder: Path) -> None:
        shards = ShardWriter(folder)
        program = record_encoder(architecture, request.weights, shards.write)
        shards.finish()
        (folder / _PROGRAM_FILE).write_text(json.dumps(attrs.asdict(program)), encoding="utf-8")

    return convert_encoder(request, {"weights": request.weights}, write)
