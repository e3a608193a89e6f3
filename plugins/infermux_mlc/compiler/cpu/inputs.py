"""Prepares the inputs of a matrix product: spread if its weights are, and rounded as its `Dot` wants.

They lie as `[stretches, rows]` *records*. A record has its words of inputs, and then each run's scale, each
run's sum, and the biases.
"""

from collections.abc import Sequence

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.dots import Dot, choose_dot
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import INPUT_HEADER
from infermux_mlc.format.panels import Kind, Panels

_LANES = 16


class Record:
    """Where its parts start, and its size, in words."""

    def __init__(self, panels: Panels, dot: Dot) -> None:
        inputs = panels.stretch // dot.together
        self.scales, self.sums, self.biases = range(inputs, inputs + INPUT_HEADER, INPUT_HEADER // 3)
        self.size = inputs + INPUT_HEADER


@kernel
def prepare(task: Task, kind: Kind, width: int) -> None:
    panels = Panels.of(kind, width)
    dot = choose_dot(panels, task.tuning)
    x, factors, out, rows, record = (
        task.row(width),
        task.array(),
        task.integer(),
        task.rows(),
        Record(panels, dot),
    )
    with ir.loop(panels.stretches(width)) as stretch:
        start = ir.let(stretch * panels.stretch)
        values = _padded(x, start, panels.stretch, width)
        if panels.is_spread:
            values = [x * factors.load(start + _LANES * n, _LANES) for n, x in enumerate(values)]
            values = hadamard(values, panels.hadamard_size)
        words = ir.memory(out + (stretch * rows + task.number) * (4 * record.size), "int32")
        each = panels.run // _LANES
        for run in range(panels.runs):
            _store_run(dot, panels, record, words, run, [ir.let(x) for x in values[run * each :][:each]])


def hadamard(vectors: Sequence[Expr], size: int) -> list[Expr]:
    """Each `size` values times the Hadamard matrix of ones and minus ones."""
    values = [ir.let(x) for x in vectors]
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        if distance < _LANES:
            signs = ir.let(ir.constants([-1 if lane & distance else 1 for lane in range(_LANES)], "float32"))
            values = [ir.let(x * signs + ir.partners(x, distance)) for x in values]
        else:
            far = distance // _LANES
            values = [
                ir.let(values[n ^ far] - x if n & far else values[n ^ far] + x) for n, x in enumerate(values)
            ]
    return values


def _store_run(dot: Dot, panels: Panels, record: Record, words: Array, run: int, values: list[Expr]) -> None:
    scale = ir.splat(1.0, 1)
    if dot.together > 1:
        scale = ir.let(tirx.max(dot.step_size(values), 1e-20))
        inverse = ir.let(ir.splat(1.0 / scale, _LANES))
        values = [ir.let(ir.nearest_integer(x * inverse)) for x in values]
        for number, bias in enumerate(dot.biases(values)):
            words.store(record.biases + run + number, bias)
    for number, x in enumerate(values):
        packed = dot.words(x) if dot.together > 1 else ir.bits_as(x, "int32")
        words.store((run * panels.run + number * _LANES) // dot.together, packed)
    words.store(record.scales + run, ir.bits_as(scale, "int32"))
    if panels.has_offsets:
        total = ir.cast(ir.total(ir.sum_of(values)), "float32") * scale
        words.store(record.sums + run, ir.bits_as(total, "int32"))


def _padded(x: Array, start: Expr, count: int, width: int) -> list[Expr]:
    """With zeros past `width`."""
    if width % count:
        whole, x = x, ir.local(count)
        x.store(0, ir.splat(0.0, count))
        with ir.loop(ir.smaller(width - start, count)) as at:
            x.store(at, whole.load(start + at))
        start = 0
    return [x.load(start + at, _LANES) for at in range(0, count, _LANES)]
