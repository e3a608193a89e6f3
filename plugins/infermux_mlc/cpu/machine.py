"""Holds the tables and buffers of a plan, and runs it with one call into the library."""

from collections.abc import Sequence as Many
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Floats
from infermux_mlc.cpu.library import CpuLibrary
from infermux_mlc.cpu.memory import address_of, allocate
from infermux_mlc.cpu.steps import Argument, Buffer, Plan
from infermux_mlc.cpu.weights import Tensors
from infermux_mlc.format.call import CHUNK_ROWS, Call, Row, Sequence, Tile

Table = NDArray[np.int64]
# A call that wants more rows of logits gets buffers of its own, which would be too large to keep.
_MOST_KEPT_ROWS = 64


@attrs.define(eq=False)
class Parameters:
    """The tensors that a plan is run with. Caches that have the same can share a call."""

    tensors: Tensors
    #: The plan's tables, with the phases last; and the buffers whose addresses they hold.
    tables: list[Table] = attrs.Factory(list)
    address: int = 0
    generation: int = -1


class Machine:
    """`reserve`, fill the tables, and `run`."""

    def __init__(self, plan: Plan, library: CpuLibrary, threads: int) -> None:
        self._plan, self._library, self._threads = plan, library, threads
        arguments = (x for phase in plan.phases for step in phase.steps for x in step.arguments)
        self._buffers = {x: np.empty(0, np.uint8) for x in arguments if isinstance(x, Buffer)}
        self._call = np.zeros(len(Call), np.int64)
        self._counters = np.zeros((threads + 1, len(plan.phases)), np.int64)
        self._addresses = address_of(self._call), address_of(self._counters)
        self._generation, self._room = 0, (0, 0, 0, 0)
        self.reserve(1, 1, 1, 1)

    def reserve(self, rows: int, wanted: int, sequences: int, tiles: int) -> None:
        needed, room = (rows, wanted, sequences, tiles), self._room
        if any(map(int.__gt__, needed, room)) or wanted <= _MOST_KEPT_ROWS < room[1]:
            kept = (room[0], room[1] if room[1] <= _MOST_KEPT_ROWS else 1, *room[2:])
            self._allocate(
                *(max(1 << (n - 1).bit_length(), old) for n, old in zip(needed, kept, strict=True))
            )
        chunks = (-(-rows // CHUNK_ROWS), -(-wanted // CHUNK_ROWS))
        self._call[: Call.ROW_TABLE] = 1, rows, chunks[0], wanted, chunks[1], sequences, tiles

    def run(self, parameters: Parameters) -> Floats:
        """Gives rows that the next run overwrites. There may be more than were reserved."""
        if parameters.generation != self._generation:
            self._bind(parameters)
        self._library.run(parameters.address, len(self._plan.phases), *self._addresses, self._threads)
        return self._result

    def _allocate(self, rows: int, wanted: int, sequences: int, tiles: int) -> None:
        self._room, self._generation = (rows, wanted, sequences, tiles), self._generation + 1
        counts = {Call.ONE: 1, Call.ROWS: rows, Call.WANTED: wanted, Call.SEQUENCES: sequences}
        sizes = [counts[x.rows.unit] * x.rows.times * x.bytes_a_row + x.spare_bytes for x in self._buffers]
        self._buffers = dict(zip(self._buffers, allocate(sizes), strict=True))
        result = self._plan.result
        self._result = self._buffers[result].view(np.float32).reshape(-1, result.bytes_a_row // 4)
        self.rows: Table = np.zeros((rows, len(Row)), np.int64)
        self.sequences: Table = np.zeros((sequences, len(Sequence)), np.int64)
        self.tiles: Table = np.zeros((tiles, len(Tile)), np.int64)
        self._call[Call.ROW_TABLE :] = [address_of(x) for x in (self.rows, self.sequences, self.tiles)]

    def _bind(self, parameters: Parameters) -> None:
        """In one table, which is read in order."""
        addresses: dict[Any, int] = {
            key: address_of(array) for key, array in (*self._buffers.items(), *parameters.tensors.items())
        }
        steps = [step for phase in self._plan.phases for step in phase.steps]
        sizes = (1 + len(x) if isinstance(x, tuple) else 1 for step in steps for x in step.arguments)
        table = np.empty(sum(sizes) + 2 * len(steps), np.int64)
        words: list[int] = []
        start = address_of(table)

        def put(values: Many[int]) -> int:
            words.extend(values)
            return start + 8 * (len(words) - len(values))

        def resolve(argument: Argument) -> int:
            if isinstance(argument, tuple):
                return put([addresses[name] for name in argument])
            return argument if isinstance(argument, int) else addresses[argument]

        phases = []
        for phase in self._plan.phases:
            entries = [
                (self._library.kernels[x.kernel], put([*map(resolve, x.arguments)])) for x in phase.steps
            ]
            tasks, address = phase.tasks, put([word for entry in entries for word in entry])
            phases.append((tasks.rows.unit, tasks.rows.times, tasks.most, tasks.each, address, len(entries)))
        table[:] = words
        parameters.tables = [table, np.array(phases, np.int64)]
        parameters.address, parameters.generation = address_of(parameters.tables[-1]), self._generation
