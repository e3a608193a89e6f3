"""The library's entry: all threads go through a plan in one call, with no runtime between its phases.

Each thread starts on a share of its own of a phase's tasks, which keeps its reads in one stream, and then
helps the others. It waits for tasks, never for threads, so one that is slow or descheduled holds up no more
than the task that it has.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as tir

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr, Register
from infermux_mlc.format.call import Phase

# TVM has no atomics for the CPU.
_ATOMICS = """
define i64 @infermux_add(i64 %address, i64 %amount) {
  %pointer = inttoptr i64 %address to ptr
  %before = atomicrmw add ptr %pointer, i64 %amount acq_rel
  ret i64 %before
}
define i64 @infermux_read(i64 %address) {
  %pointer = inttoptr i64 %address to ptr
  %value = load atomic i64, ptr %pointer acquire, align 8
  ret i64 %value
}
"""
# Checks before a waiting thread starts to give its core away: a few microseconds.
_SPINS = 256


def run(kernels: Sequence[Any], triple: str) -> None:
    """Its `counters` are `[threads + 1, phases]`: the tasks taken from each share, and the tasks done."""
    plan, phases, call, counters, threads = (tir.arg("a", tirx.Var("a", "int64")) for _ in range(5))
    with ir.loop((threads + 1) * phases) as at:
        ir.memory(counters, "int64").store(at, ir.index(0))
    with (
        tir.attr(0, "pragma_import_llvm", tirx.StringImm(_ATOMICS)),
        tir.parallel(ir.index(0), threads) as thread,
        ir.loop(phases) as number,
    ):
        fields = ir.memory(plan + number * (8 * len(Phase)), "int64")
        unit, times, most, each, table, steps = (ir.let(fields.load(field)) for field in Phase)
        tasks = ir.let(tirx.min(ir.memory(call, "int64").load(unit) * times, most) * each)
        done = ir.let(counters + 8 * (threads * phases + number))
        with ir.loop(threads) as turn, ir.when(_read(done) < tasks):
            _, owner = ir.split(thread + turn, threads)
            # Rounded up, so that a lone task falls to the first thread, which has its inputs in cache.
            first, end = (ir.split(tasks * (owner + n) + threads - 1, threads)[0] for n in range(2))
            taken, finished = ir.let(counters + 8 * (owner * phases + number)), Register(ir.index(0))
            with ir.when(first + _read(taken) < end):
                task = Register(first + _add(taken, 1))
                with ir.repeat_while(task.get() < end):
                    _run_steps(kernels, ir.memory(table, "int64"), steps, call, task.get())
                    finished.add(1)
                    task.set(first + _add(taken, 1))
                _add(done, finished.get())
        _wait(done, tasks, triple)


def _run_steps(kernels: Sequence[Any], table: ir.Array, steps: Expr, call: Expr, task: Expr) -> None:
    with ir.loop(steps) as step:
        wanted, arguments = (ir.let(table.load(2 * step + n)) for n in range(2))
        for number, function in enumerate(kernels):
            with ir.when(wanted == number):
                tir.evaluate(tvm.ir.Call(function, [arguments, call, task], ret_ty="int32"))


def _wait(done: Expr, tasks: Expr, triple: str) -> None:
    spins, is_pending = Register(ir.index(0)), Register(_read(done) < tasks)
    with ir.repeat_while(is_pending.get()):
        spins.add(1)
        if triple.startswith("x86"):
            tir.evaluate(tir.call_llvm_intrin("void", "llvm.x86.sse2.pause"))
        with ir.when(spins.get() > _SPINS):
            tir.evaluate(
                tirx.call_extern("int32", "SwitchToThread" if "windows" in triple else "sched_yield")
            )
        is_pending.set(_read(done) < tasks)


def _add(address: Expr, amount: Expr) -> Expr:
    """Gives the value from before."""
    return ir.let(tirx.call_extern("int64", "infermux_add", address, ir.index(amount)))


def _read(address: Expr) -> Expr:
    return ir.let(tirx.call_extern("int64", "infermux_read", address))
