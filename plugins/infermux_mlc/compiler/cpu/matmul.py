"""Prepared rows times a matrix. A task is one panel, for a chunk of rows or for the rows of one expert.

A row's result does not depend on the rows beside it, to the last bit.
"""

from collections.abc import Callable, Sequence

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.dots import Operands, choose_dot
from infermux_mlc.compiler.cpu.inputs import Record
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.streams import CACHE_LINE, fetch_next_window
from infermux_mlc.compiler.cpu.stretches import Stretch
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.call import CHUNK_ROWS, SPARE_ROWS
from infermux_mlc.format.panels import PANEL, Kind, Panels

# By step, column, first output and lanes.
Columns = Callable[[Expr, int, Expr, int], Expr]


@kernel
def matmul(task: Task, kind: Kind, stretch: int) -> None:
    """Its `groups` are the address of each chosen expert's number, first row and rows; or else 0."""
    inputs, rows, matrices, stretches = task.integer(), task.rows(), task.array("int64"), task.integer()
    out, outputs, groups = task.array(), task.integer(), task.integer()
    panel, matrix, first, count = (Register(ir.index(0)) for _ in range(4))
    with ir.when(groups == 0):
        number, chunk = ir.split(task.number, ir.count_of(rows, CHUNK_ROWS))
        panel.set(number)
        first.set(chunk * CHUNK_ROWS)
        count.set(ir.smaller(rows - first.get(), CHUNK_ROWS))
    with ir.when(groups != 0):
        group, number = ir.split(task.number, ir.count_of(outputs, PANEL))
        panel.set(number)
        for place, register in enumerate((matrix, first, count)):
            register.set(ir.index(ir.memory(groups, "int32").load(3 * group + place)))
    panels = Panels(kind=kind, stretch=stretch)
    weights = ir.let(matrices.load(matrix.get()) + panel.get() * stretches * panels.stretch_bytes)
    with ir.loop(ir.count_of(count.get(), CHUNK_ROWS)) as chunk:
        start = ir.let(first.get() + chunk * CHUNK_ROWS)
        product = _Product(panels, task.tuning, ir.smaller(count.get() - chunk * CHUNK_ROWS, CHUNK_ROWS))
        with ir.loop(stretches) as number:
            records = inputs + (number * rows + start) * (4 * product.record.size)
            product.add(ir.let(weights + number * panels.stretch_bytes), ir.let(records))
        product.write(out, start, outputs, ir.let(panel.get() * PANEL))


class _Product:
    """The sums of one panel for a chunk of rows. All rows take each stretch while it is in the cache."""

    def __init__(self, panels: Panels, tuning: Tuning, rows: Expr) -> None:
        self._panels, self._tuning, self._rows = panels, tuning, rows
        self._dot = choose_dot(panels, tuning)
        self.record = Record(panels, self._dot)
        self._steps = panels.run // (8 if panels.is_quantised else 2)
        # Each row fetches its share of the next stretch, so that memory is busy for as long as the core is.
        self._bytes_a_row = ir.split(panels.stretch_bytes, rows)[0]
        self._sums = ir.local((CHUNK_ROWS + SPARE_ROWS) * PANEL)
        with ir.loop(rows + SPARE_ROWS) as row:
            self._sums.store(row * PANEL, ir.splat(0.0, PANEL))

    def add(self, address: Expr, records: Expr) -> None:
        stretch, tiles = Stretch(address, self._panels, self._tuning), self._dot.tiles
        if self._panels.bits != 4:
            self._add_tiles(stretch, stretch.column, records, tiles)
            return
        with ir.when(self._rows <= tiles[1][0]):
            self._add_tiles(stretch, stretch.column, records, tiles[1:])
        with ir.when(self._rows > tiles[1][0]):
            self._add_tiles(stretch, self._unpack(stretch), records, tiles[:2])

    def write(self, out: Array, first_row: Expr, outputs: Expr, first: Expr) -> None:
        with ir.loop(self._rows) as row:
            at = ir.let((first_row + row) * outputs + first)
            with ir.when(first + PANEL <= outputs):
                out.store(at, self._sums.load(row * PANEL, PANEL))
            with ir.when(first + PANEL > outputs), ir.loop(outputs - first) as lane:
                out.store(at + lane, self._sums.load(row * PANEL + lane))

    def _unpack(self, stretch: Stretch) -> Columns:
        """To bytes, once for all the rows."""
        words, lanes = ir.local(self._panels.stretch // 4 * PANEL, "int32"), self._dot.lanes
        with ir.loop(self._panels.stretch // 8) as step, ir.loop(PANEL // lanes) as vector:
            for column in range(2):
                unpacked = stretch.column(step, column, vector * lanes, lanes)
                words.store((2 * step + column) * PANEL + vector * lanes, unpacked)
        return lambda step, column, output, lanes: words.load((2 * step + column) * PANEL + output, lanes)

    def _add_tiles(
        self, stretch: Stretch, columns: Columns, records: Expr, tiles: Sequence[tuple[int, int]]
    ) -> None:
        """A tile may reach past the last row, where that is quicker than smaller ones."""
        done = Register(ir.index(0))
        for tile in tiles:
            least = 1 if tile == tiles[-1] else max(tile[0] - 1, 2)
            with ir.repeat_while(self._rows - done.get() >= least):
                words = ir.memory(records + done.get() * (4 * self.record.size), "int32")
                self._add_tile(stretch, columns, words, ir.let(done.get()), *tile)
                done.add(tile[0])

    def _add_tile(
        self, stretch: Stretch, columns: Columns, words: Array, first_row: Expr, rows: int, vectors: int
    ) -> None:
        panels, record, lanes, steps = self._panels, self.record, self._dot.lanes, self._steps
        slices, run_words = PANEL // (vectors * lanes), panels.run // self._dot.together
        all_steps = slices * panels.runs * steps
        share = ir.let(first_row * self._bytes_a_row)
        stride = ir.count_of(self._bytes_a_row * ir.smaller(self._rows - first_row, rows), all_steps)
        stride, lines = ir.let(stride), -(-panels.value_bytes // (all_steps * CACHE_LINE))
        if rows == slices == 1 and panels.kind == "spread8" and lanes == 8:
            lines = 0  # It reads one plain stream, which Zen 2 fetches a sixth faster when left alone.
        with ir.loop(slices) as part, ir.loop(panels.runs) as run:
            outputs = [part * (vectors * lanes) + vector * lanes for vector in range(vectors)]

            def prefetch(step: Expr) -> None:
                at = ir.let(share + ((part * panels.runs + run) * steps + step) * stride)
                if self._tuning.fetches_in_streams:
                    # With the scales, a lone row's stride is longer than the lines of one call.
                    for call in range(2 if rows == 1 and panels.is_quantised else 1):
                        fetch_next_window(stretch.address + at + call * lines * CACHE_LINE, lines)
                    return
                for line in range(lines):
                    stretch.values.prefetch(0, at + panels.stretch_bytes + line * CACHE_LINE, cache_level=2)

            operands = Operands(
                rows=rows,
                vectors=vectors,
                steps=steps,
                weights=lambda step, column, n: columns(run * steps + step, column, outputs[n], lanes),
                inputs=lambda row, at, count: words.load(row * record.size + run * run_words + at, count),
                bias=lambda row, at: words.load(row * record.size + record.biases + run + at),
                prefetch=prefetch,
            )
            sums = self._dot.sums(operands)

            def of_row(row: int, field: int) -> Expr:
                return ir.splat(ir.bits_as(words.load(row * record.size + field + run), "float32"), lanes)

            for vector, output in enumerate(outputs):
                scales = ir.let(stretch.scales(run, output, lanes)) if panels.is_quantised else None
                offsets = ir.let(stretch.offsets(run, output, lanes)) if panels.has_offsets else None
                for row in range(rows):
                    at = (first_row + row) * PANEL + output
                    total, added = self._sums.load(at, lanes), sums[row][vector]
                    total += added if scales is None else added * (scales * of_row(row, record.scales))
                    if offsets is not None:
                        total += offsets * of_row(row, record.sums)
                    self._sums.store(at, total)
