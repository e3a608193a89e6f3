"""Runs a few nodes on the CPU's kernels, compiled in this process."""

import attrs
import numpy as np

from infermux.plugin import Device
from infermux_mlc.compiler.cpu.library import build
from infermux_mlc.cpu.library import read_cpu_library
from infermux_mlc.cpu.machine import Machine, Parameters
from infermux_mlc.cpu.schedule import Schedule
from infermux_mlc.cpu.steps import Plan, Rows
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.call import Call, Row
from infermux_mlc.format.job import CpuJob

CPU = Device(name="cpu", kind="cpu")
HERE = target_of(CPU)


def without(*features):
    """This CPU, as the kernels would be written if it lacked these."""
    return attrs.evolve(HERE, cpu_features=tuple(set(HERE.cpu_features) - set(features)))


def compiled(kernels, target=HERE, activations="float32", cache_type="float32"):
    return build(CpuJob(kernels=kernels, target=target, activations=activations, cache_type=cache_type))


def plan_on_rows(add_steps, inputs, outputs):
    """`add_steps` gets a schedule, and the buffers of the input and the result."""
    schedule, rows = Schedule(), Rows(Call.ROWS)
    x, out = schedule.take(rows, inputs), schedule.take(rows, outputs)
    schedule.for_each_row(rows, ("look_up", inputs, "POSITION"), "x", x)
    add_steps(schedule, x, out)
    return Plan(phases=schedule.phases, result=out, page_groups=[], state_bytes=0)


def runner(plans, **job):
    module = compiled(sorted({kernel for plan in plans for kernel in plan.kernels}, key=repr), **job)
    library = read_cpu_library(None, module, CPU)

    def run(plan, x, tensors):
        machine = Machine(plan, library, 2)
        machine.reserve(len(x), 0, 0, 0)
        machine.rows[: len(x), Row.POSITION] = machine.rows[: len(x), Row.TOKEN] = range(len(x))
        return machine.run(Parameters({"x": np.ascontiguousarray(x), **tensors}))[: len(x)].copy()

    return run
