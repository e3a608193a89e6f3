"""From a program's nodes to the steps that the CPU's library runs."""

import math

import numpy as np

from infermux_mlc.cpu.products import Routing, add_linear, factors_of
from infermux_mlc.cpu.schedule import Schedule
from infermux_mlc.cpu.steps import Argument, Buffer, PageGroup, Plan, Rows, Tasks
from infermux_mlc.format.call import MOST_SLICES, Call, Kernel, head_bytes
from infermux_mlc.format.program import Heads, Node, Program, last_reads

_ALL_ROWS, _SEQUENCES, _TILES = Rows(Call.ROWS), Rows(Call.SEQUENCES), Rows(Call.TILES)
# The most columns in a task of a convolution.
_COLUMNS = 256


def make_plan(program: Program, cache_type: str) -> Plan:
    return _Planner(program, cache_type).plan()


class _Planner:
    def __init__(self, program: Program, cache_type: str) -> None:
        self._program, self._cache_type, self._schedule = program, cache_type, Schedule()
        windows = dict.fromkeys(node.window for node in program.nodes if node.operation == "attention")
        self._groups = {window: PageGroup(window=window) for window in windows}
        #: By layer: the arguments that find its pages.
        self._pages: dict[int, tuple[int, int, int]] = {}
        self._state_bytes = 0

    def plan(self) -> Plan:
        nodes, schedule = self._program.nodes, self._schedule
        values: dict[int, Buffer] = {}
        routings: dict[int, Routing] = {}
        for number, (node, finished) in enumerate(zip(nodes, last_reads(nodes), strict=True)):
            if node.operation == "choose_experts":
                routings[number] = Routing(schedule, node, values[node.inputs[0]])
            elif node.inputs[1:] and node.inputs[1] in routings:
                values[number] = routings[node.inputs[1]].add(node, values[node.inputs[0]])
            else:
                values[number] = self._add(node, [values[source] for source in node.inputs])
            if number == 0:
                schedule.for_each_row(_ALL_ROWS, ("replace_rows", node.width), values[0])
            for source in values.keys() & finished:
                schedule.give_back(values[source])
        return Plan(
            phases=schedule.phases,
            result=values[len(nodes) - 1],
            page_groups=list(self._groups.values()),
            state_bytes=self._state_bytes,
        )

    def _add(self, node: Node, inputs: list[Buffer]) -> Buffer:
        schedule, heads, name = self._schedule, node.heads or self._program.heads, node.weights or ""
        rows = (
            Rows(Call.WANTED) if node.operation == "wanted_rows" else inputs[0].rows if inputs else _ALL_ROWS
        )
        out, vector = schedule.take(rows, node.width), [name] if node.vector_length else []
        match node.operation:
            case "linear" if node.packing:
                add_linear(schedule, name, node.packing, inputs[0], out)
            case "embedding" if packing := node.packing:
                kernel = ("embedding", packing.panels.kind, node.width)
                schedule.for_each_row(rows, kernel, f"{name}.panels", factors_of(name, packing), out)
            case "wanted_rows":
                schedule.alone(Tasks(rows=rows), ("look_up", node.width, "WANTED"), *inputs, out)
            case "attention" | "shared_attention":
                self._add_attention(node, heads, inputs[0], out)
            case "self_attention" | "causal_self_attention":
                settings = (
                    node.scale,
                    node.window,
                    int(node.operation != "self_attention"),
                    node.vector_length,
                )
                attention = ("self_attention", heads.queries, heads.keys, heads.size, *settings)
                schedule.alone(Tasks(rows=_TILES, each=heads.queries), attention, *inputs, *vector, out)
            case "convolution" | "delta_rule" | "selective_scan":
                self._add_recurrence(node, *inputs, name, out)
            case "columns":
                widths = (*node.input_widths, *(node.sizes or node.input_widths))
                schedule.for_each_row(rows, ("columns", node.width, *widths), *inputs, node.start, out)
            case "scale":
                bits = int(np.float32(node.scale).view(np.int32))
                schedule.for_each_row(rows, ("scale", node.width), *inputs, bits, out)
            case _:
                schedule.for_each_row(rows, _row_kernel(node, heads), *inputs, *vector, out)
        return out

    def _add_attention(self, node: Node, heads: Heads, x: Buffer, out: Buffer) -> None:
        schedule, shape = self._schedule, (heads.queries, heads.keys, heads.size)
        if node.operation == "attention":
            group = self._groups[node.window]
            self._pages[node.layer] = (
                group.page_bytes,
                list(self._groups).index(node.window),
                len(self._groups),
            )
            group.page_bytes += heads.keys * head_bytes(heads.size, self._cache_type)
            schedule.for_each_row(_ALL_ROWS, ("append", *shape), x, *self._pages[node.layer])
        partial = schedule.kept("slices", _SEQUENCES, 4 * MOST_SLICES * heads.queries * (heads.size + 2))
        arguments = (x, x.bytes_a_row // 4, out, partial, *self._pages[node.layer], node.window or 0)
        schedule.alone(
            Tasks(rows=_TILES, each=heads.keys), ("attention", *shape), *arguments, node.weights or 0
        )
        schedule.for_each_row(_ALL_ROWS, ("merge_slices", heads.queries, heads.size), partial, out)

    def _add_recurrence(self, node: Node, *arguments: Argument) -> None:
        kernel: Kernel
        if node.operation == "convolution":
            (taps,), columns = node.sizes, math.gcd(node.width, _COLUMNS)
            kernel = ("convolution", node.width, taps, columns, node.function)
            parts, values = node.width // columns, (taps - 1) * node.width
        else:
            kernel, parts, values = (node.operation, *node.sizes), node.sizes[1], math.prod(node.sizes[1:])
        self._schedule.alone(Tasks(rows=_SEQUENCES, each=parts), kernel, *arguments, self._state_bytes)
        self._state_bytes += 4 * (values + -values % 16)


def _row_kernel(node: Node, heads: Heads) -> Kernel:
    """Of a node whose kernel takes its inputs, any vector, and its result."""
    width = node.width
    kernels: dict[str, Kernel] = {
        "norm": ("norm", width, node.vector_length, *node.epsilons),
        "layer_norm": ("layer_norm", width, *node.epsilons),
        "apply": ("apply", width, node.function),
        "clamped_gate": ("clamped_gate", width, node.limit, node.scale),
        "scale_by_position": ("scale_by_position", width, node.scale, node.period),
        "multiply_groups": ("multiply_groups", width, *node.sizes),
        "concatenate": ("concatenate", *node.input_widths),
        "angles": ("angles", width, node.scale),
        "rotate": (
            "rotate",
            heads.queries,
            heads.keys,
            heads.size,
            node.rotary_size,
            node.scale,
            *node.epsilons,
        ),
        "position_embedding": ("look_up", width, "POSITION"),
        "type_embedding": ("look_up", width, "TYPE"),
        **{name: ("gated", width, name) for name in ("silu", "gelu_tanh")},
        **{name: ("pair", width, name) for name in ("add", "multiply", "bias", "weigh")},
    }
    return kernels[node.operation]
