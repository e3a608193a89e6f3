"""The kernels that look rows up."""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.inputs import hadamard
from infermux_mlc.compiler.cpu.ir import Expr
from infermux_mlc.compiler.cpu.stretches import Stretch
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import Row
from infermux_mlc.format.panels import PANEL, Kind, Panels


@kernel
def embedding(task: Task, kind: Kind, width: int) -> None:
    """Reads the panels that the output layer multiplies by, so that a tied table is kept once."""
    table, factors, out, panels = task.integer(), task.array(), task.row(width), Panels.of(kind, width)
    panel, output = ir.split(task.field(Row.TOKEN, task.number), PANEL)
    values, size = ir.local(panels.stretch), panels.stretch
    with ir.loop(panels.stretches(width)) as number:
        address = table + (panel * panels.stretches(width) + number) * panels.stretch_bytes
        stretch, each = Stretch(address, panels, task.tuning), 4 if panels.is_quantised else 1
        with ir.loop(size // (2 * each)) as step:
            for column in range(2):
                at, word = ir.let((2 * step + column) * each), stretch.column(step, column, output, 1)
                values.store(at, _weights(stretch, panels, word, at, output) if each > 1 else word)
        if panels.is_spread:
            places = range(0, size, 16)
            vectors = hadamard([values.load(at, 16) for at in places], panels.hadamard_size)
            for at, vector in zip(places, vectors, strict=True):
                values.store(at, vector * factors.load(number * size + at, 16))
        with ir.loop(ir.smaller(width - number * size, size)) as at:
            out.store(number * size + at, values.load(at))


def _weights(stretch: Stretch, panels: Panels, word: Expr, at: Expr, output: Expr) -> Expr:
    run = tirx.truncdiv(at, ir.index(panels.run))
    codes = ir.cast(ir.bits_as(word, "uint8"), "float32") - ir.splat(panels.zero, 4)
    weights = codes * ir.splat(stretch.scales(run, output, 1), 4)
    return weights + ir.splat(stretch.offsets(run, output, 1), 4) if panels.has_offsets else weights


@kernel
def replace_rows(task: Task, width: int) -> None:
    out, address = task.row(width), task.field(Row.EMBEDDING, task.number)
    with ir.when(address != 0):
        ir.copy(ir.memory(address), 0, out, 0, width)


@kernel
def look_up(task: Task, width: int, field: str) -> None:
    """The row of floats that a field of the call's row names."""
    table, out = task.array(), task.row(width)
    ir.copy(table, task.field(Row[field], task.number) * width, out, 0, width)
