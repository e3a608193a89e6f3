"""A mixture of experts. Each pair of a row and a chosen expert gets a *slot*, and slots are sorted by expert.

`choices` holds each pair's expert, slot and weight; `slots` each slot's expert and row; and `groups` each
chosen expert's number, first slot and slots.
"""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.dots import choose_dot
from infermux_mlc.compiler.cpu.inputs import Record
from infermux_mlc.compiler.cpu.ir import Expr, Register
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.panels import Kind, Panels


@kernel
def choose_experts(task: Task, experts: int, chosen: int, normalizes: int) -> None:
    scores, choices = task.row(experts), task.array("int32")
    best, numbers = ir.local(chosen), ir.local(chosen, "int32")
    best.store(0, ir.splat(float("-inf"), chosen))
    with ir.loop(chosen) as place:  # Even NaN scores must name real experts.
        numbers.store(place, _small(place))
    with ir.loop(experts) as expert, ir.when(scores.load(expert) > best.load(chosen - 1)):
        place = Register(ir.index(chosen - 1))
        above = tirx.max(place.get() - 1, ir.index(0))
        with ir.repeat_while(tirx.all(place.get() > 0, scores.load(expert) > best.load(above))):
            for kept in (best, numbers):
                kept.store(place.get(), kept.load(above))
            place.add(-1)
        best.store(place.get(), scores.load(expert))
        numbers.store(place.get(), _small(expert))
    counted, count = (best, chosen) if normalizes else (scores, experts)
    total = Register(ir.splat(0.0, 1))
    with ir.vectors(count) as (at, lanes):
        total.add(ir.total(ir.exp(counted.load(at, lanes) - ir.splat(best.load(0), lanes))))
    with ir.loop(chosen) as place:
        weight = ir.exp(best.load(place) - best.load(0)) / total.get()
        choices.store(3 * (task.number * chosen + place), numbers.load(place))
        choices.store(3 * (task.number * chosen + place) + 2, ir.bits_as(weight, "int32"))


@kernel
def sort_by_expert(task: Task, experts: int, chosen: int) -> None:
    choices, slots, groups = (task.array("int32") for _ in range(3))
    pairs, counts = task.rows(), ir.local(experts, "int32")
    with ir.loop(experts) as expert:
        counts.store(expert, _small(0))
        groups.store(3 * expert, ir.splat(0, 3, "int32"))
    with ir.loop(pairs) as pair:
        counts.store(choices.load(3 * pair), counts.load(choices.load(3 * pair)) + 1)
    group, first = Register(ir.index(0)), Register(_small(0))
    with ir.loop(experts) as expert, ir.when(counts.load(expert) > 0):
        count = ir.let(counts.load(expert))
        for place, value in enumerate((_small(expert), first.get(), count)):
            groups.store(3 * group.get() + place, value)
        counts.store(expert, first.get())  # From here on, the expert's next slot.
        group.add(1)
        first.add(count)
    with ir.loop(pairs) as pair:
        expert = ir.let(choices.load(3 * pair))
        slot = ir.let(counts.load(expert))
        counts.store(expert, slot + 1)
        choices.store(3 * pair + 1, slot)
        slots.store(2 * slot, expert)
        slots.store(2 * slot + 1, _small(ir.split(pair, chosen)[0]))


@kernel
def gather_inputs(task: Task, kind: Kind, width: int) -> None:
    """Copies a row's prepared inputs to a slot's."""
    panels = Panels.of(kind, width)
    size = Record(panels, choose_dot(panels, task.tuning)).size
    source, rows, slots = task.array("int32"), task.rows(), task.array("int32")
    target, count, row = task.array("int32"), task.rows(), ir.let(ir.index(slots.load(2 * task.number + 1)))
    with ir.loop(panels.stretches(width)) as stretch:
        ir.copy(source, (stretch * rows + row) * size, target, (stretch * count + task.number) * size, size)


@kernel
def expert_bias(task: Task, width: int) -> None:
    x, biases, slots, out = task.row(width), task.array(), task.array("int32"), task.row(width)
    start = ir.let(ir.index(slots.load(2 * task.number)) * width)
    with ir.vectors(width) as (at, lanes):
        out.store(at, x.load(at, lanes) + biases.load(start + at, lanes))


@kernel
def mix_experts(task: Task, width: int, chosen: int) -> None:
    x, choices, out = task.array(), task.array("int32"), task.row(width)
    with ir.vectors(width, 64) as (at, lanes):
        total = Register(ir.splat(0.0, lanes))
        with ir.loop(chosen) as place:
            slot, weight = (choices.load(3 * (task.number * chosen + place) + n) for n in (1, 2))
            weights = ir.splat(ir.bits_as(weight, "float32"), lanes)
            total.add(x.load(ir.index(slot) * width + at, lanes) * weights)
        out.store(at, total.get())


def _small(value: Expr) -> Expr:
    return ir.cast(ir.index(value), "int32")
