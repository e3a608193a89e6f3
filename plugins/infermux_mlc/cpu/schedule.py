"""Gathers steps into as few phases as they allow, and lends them buffers."""

from collections import defaultdict

from infermux_mlc.cpu.steps import Argument, Buffer, Phase, Rows, Step, Tasks
from infermux_mlc.format.call import Kernel


class Schedule:
    def __init__(self) -> None:
        self.phases: list[Phase] = []
        #: Those of the last phase, if each of its tasks touches only its own row.
        self._open_rows: Rows | None = None
        self._spare: dict[tuple[Rows, int], list[Buffer]] = defaultdict(list)
        self._kept: dict[tuple[str, Rows], Buffer] = {}

    def for_each_row(self, rows: Rows, kernel: Kernel, *arguments: Argument) -> None:
        """Such steps follow one another in one task, while the row is in the cache."""
        if rows != self._open_rows:
            self.phases.append(Phase(Tasks(rows=rows), []))
        self._open_rows = rows
        self.phases[-1].steps.append(Step(kernel, arguments))

    def alone(self, tasks: Tasks, kernel: Kernel, *arguments: Argument) -> None:
        self.phases.append(Phase(tasks, [Step(kernel, arguments)]))
        self._open_rows = None

    def take(self, rows: Rows, width: int) -> Buffer:
        """Only values of one width share a buffer, so no task writes over another task's row."""
        spare = self._spare[rows, 4 * width]
        return spare.pop() if spare else Buffer(rows=rows, bytes_a_row=4 * width)

    def give_back(self, buffer: Buffer) -> None:
        self._spare[buffer.rows, buffer.bytes_a_row].append(buffer)

    def kept(self, purpose: str, rows: Rows, bytes_a_row: int, spare_bytes: int = 0) -> Buffer:
        """The one buffer that all layers use for `purpose`."""
        buffer = self._kept.setdefault((purpose, rows), Buffer(rows=rows, bytes_a_row=0))
        buffer.bytes_a_row = max(buffer.bytes_a_row, bytes_a_row)
        buffer.spare_bytes = max(buffer.spare_bytes, spare_bytes)
        return buffer
