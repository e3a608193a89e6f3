"""The steps of a matrix product, and of a mixture of experts."""

from infermux_mlc.cpu.schedule import Schedule
from infermux_mlc.cpu.steps import Argument, Buffer, Rows, Tasks
from infermux_mlc.format.call import INPUT_HEADER, SPARE_ROWS, Call
from infermux_mlc.format.panels import PANEL
from infermux_mlc.format.program import Node, Packing

_CHUNKS = {Call.ROWS: Call.ROW_CHUNKS, Call.WANTED: Call.WANTED_CHUNKS}


def factors_of(name: str, packing: Packing) -> Argument:
    return f"{name}.factors" if packing.panels.is_spread else 0


def add_linear(schedule: Schedule, name: str, packing: Packing, x: Buffer, out: Buffer) -> None:
    tasks = Tasks(rows=Rows(_CHUNKS[x.rows.unit]), each=-(-packing.outputs // PANEL))
    _multiply(schedule, tasks, _prepare(schedule, name, packing, x), (name,), packing, out, 0)


class Routing:
    """One layer's choice of experts, and the steps that follow it: see `compiler/cpu/experts.py`."""

    def __init__(self, schedule: Schedule, node: Node, scores: Buffer) -> None:
        self._schedule, (self._experts, self._chosen, _) = schedule, node.sizes
        self.rows = Rows(scores.rows.unit, self._chosen)
        self._choices, self._slots = (schedule.kept(name, self.rows, 12) for name in ("choices", "slots"))
        self._groups = schedule.kept("groups", Rows(Call.ONE), 12 * self._experts)
        schedule.for_each_row(scores.rows, ("choose_experts", *node.sizes), scores, self._choices)
        tables = (self._choices, self._slots, self._groups)
        sort = ("sort_by_expert", self._experts, self._chosen)
        schedule.alone(Tasks(rows=Rows(Call.ONE)), sort, *tables, *_count(self.rows))

    def add(self, node: Node, x: Buffer) -> Buffer:
        schedule, name = self._schedule, node.weights or ""
        out = schedule.take(
            Rows(self.rows.unit) if node.operation == "mix_experts" else self.rows, node.width
        )
        if node.packing:
            self._add_linear(name, node.packing, x, out, by_row=node.sizes == (1,))
        elif node.operation == "expert_bias":
            schedule.for_each_row(self.rows, ("expert_bias", node.width), x, name, self._slots, out)
        else:  # It reads the slots of other tasks, which are other rows even if there are as many.
            kernel = ("mix_experts", node.width, self._chosen)
            schedule.alone(Tasks(rows=out.rows), kernel, x, self._choices, out)
        return out

    def _add_linear(self, name: str, packing: Packing, x: Buffer, out: Buffer, *, by_row: bool) -> None:
        schedule, names = self._schedule, tuple(f"{name}.{expert}" for expert in range(self._experts))
        inputs = _prepare(schedule, names[0], packing, x)
        if by_row:
            source, inputs = inputs, _inputs(schedule, "gathered", self.rows, packing)
            kernel = ("gather_inputs", packing.panels.kind, packing.inputs)
            arguments = (source, *_count(x.rows), self._slots, inputs, *_count(self.rows))
            schedule.alone(Tasks(rows=self.rows), kernel, *arguments)
        tasks = Tasks(rows=self.rows, most=self._experts, each=-(-packing.outputs // PANEL))
        _multiply(schedule, tasks, inputs, names, packing, out, self._groups)


def _prepare(schedule: Schedule, name: str, packing: Packing, x: Buffer) -> Buffer:
    inputs, kernel = (
        _inputs(schedule, "inputs", x.rows, packing),
        ("prepare", packing.panels.kind, packing.inputs),
    )
    schedule.for_each_row(x.rows, kernel, x, factors_of(name, packing), inputs, *_count(x.rows))
    return inputs


def _inputs(schedule: Schedule, purpose: str, rows: Rows, packing: Packing) -> Buffer:
    """With room for float32, which the library may have been compiled for."""
    record = 4 * (packing.panels.stretch + INPUT_HEADER)
    return schedule.kept(
        purpose, rows, record * packing.panels.stretches(packing.inputs), record * SPARE_ROWS
    )


def _multiply(
    schedule: Schedule,
    tasks: Tasks,
    inputs: Buffer,
    names: tuple[str, ...],
    packing: Packing,
    out: Buffer,
    groups: Argument,
) -> None:
    panels, matrices = packing.panels, tuple(f"{name}.panels" for name in names)
    arguments = (
        inputs,
        *_count(inputs.rows),
        matrices,
        panels.stretches(packing.inputs),
        out,
        packing.outputs,
    )
    schedule.alone(tasks, ("matmul", panels.kind, panels.stretch), *arguments, groups)


def _count(rows: Rows) -> tuple[int, int]:
    return rows.unit, rows.times
