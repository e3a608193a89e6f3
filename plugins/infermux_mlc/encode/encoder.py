"""Converts and compiles an encoder once, and runs it on texts that lie end to end."""

import json
from pathlib import Path

import attrs
import cattrs
import numpy as np

from infermux.plugin import Encoder, EncoderArchitecture, Floats, LoadRequest, TextBatch, convert_encoder
from infermux_mlc.cpu.library import read_cpu_library
from infermux_mlc.cpu.machine import Machine, Parameters
from infermux_mlc.cpu.planner import make_plan
from infermux_mlc.cpu.weights import load_weights
from infermux_mlc.devices.building import cpu_library_for
from infermux_mlc.devices.discovery import target_of, use_threads
from infermux_mlc.devices.loading import open_module
from infermux_mlc.encode.operations import record_encoder
from infermux_mlc.format.call import CHUNK_ROWS, Row, Sequence, Tile
from infermux_mlc.format.program import BLOCK, Program
from infermux_mlc.format.shards import ShardWriter, read_index

_PROGRAM_FILE = "program.json"


class MLCEncoder(Encoder):
    batch_tokens = 4 * CHUNK_ROWS

    def __init__(self, request: LoadRequest) -> None:
        self.weights, folder, device = request.weights, _convert(request), request.device
        program = cattrs.structure(json.loads((folder / _PROGRAM_FILE).read_bytes()), Program)
        path = cpu_library_for(request, program, self.weights, target_of(device))
        library = read_cpu_library(path, open_module(path, device), device)
        self._machine = Machine(make_plan(program, library.cache_type), library, request.threads)
        self._parameters = Parameters(load_weights(program, read_index(folder)))
        self._threads: int | None = request.threads

    def encode(self, batch: TextBatch) -> Floats:
        if self._threads:  # Not before, since each calling thread has a pool of its own.
            use_threads(self._threads)
            self._threads = None
        machine, count, starts = self._machine, len(batch.tokens), batch.starts
        first, end, text_start, _ = batch.tiles(BLOCK).T
        machine.reserve(count, 0, len(starts), len(first))
        rows, texts, tiles = (
            machine.rows[:count].T,
            machine.sequences[: len(starts)].T,
            machine.tiles[: len(first)].T,
        )
        rows[Row.TOKEN], rows[Row.POSITION], rows[Row.TYPE] = batch.tokens, batch.positions, batch.types
        texts[Sequence.FIRST_ROW], texts[Sequence.ROWS] = starts, batch.lengths
        tiles[Tile.FIRST_ROW], tiles[Tile.ROWS] = first, end - first
        tiles[Tile.SEQUENCE] = np.searchsorted(starts, text_start)
        return machine.run(self._parameters)[:count]

    def close(self) -> None:
        del self._machine, self._parameters


def _convert(request: LoadRequest) -> Path:
    def write(architecture: EncoderArchitecture, folder: Path) -> None:
        shards = ShardWriter(folder)
        program = record_encoder(architecture, request.weights, shards.write)
        shards.finish()
        (folder / _PROGRAM_FILE).write_text(json.dumps(attrs.asdict(program)), encoding="utf-8")

    return convert_encoder(request, {"weights": request.weights}, write)
