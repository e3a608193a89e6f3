"""From a job to the CPU's machine code: its kernels, the entry that runs them, and a description of both."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from infermux_mlc.compiler.cpu import ir, team
from infermux_mlc.compiler.cpu.kernels import KERNELS
from infermux_mlc.compiler.cpu.task import Task
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.call import INTERFACE_VERSION, Kernel
from infermux_mlc.format.job import CpuJob

# The kernels are vectorised and unrolled already, so LLVM's higher levels would only take time.
_LLVM_OPTIONS = {"opt-level": 1}


def build(job: CpuJob, stage_done: Callable[[], object] = lambda: None) -> Any:
    features, target = job.target.cpu_features, tvm.target.Target(job.target.host | _LLVM_OPTIONS)
    tuning = Tuning(features=frozenset(features), activations=job.activations, cache_type=job.cache_type)
    functions = {
        tvm.ir.GlobalVar(f"{kernel[0]}_{number}"): _kernel(kernel, tuning)
        for number, kernel in enumerate(job.kernels)
    }
    with _function("run") as entry:
        team.run(list(functions), job.target.host.get("mtriple", ""))
    description = {
        "version": INTERFACE_VERSION,
        "kernels": job.kernels,
        "activations": job.activations,
        "cache_type": job.cache_type,
        "cpu_features": features,
    }
    with _function("description") as describe:
        text = tirx.reinterpret(ir.pointer_to("uint8"), tirx.StringImm(json.dumps(description)))
        tir.Return(tirx.reinterpret("int64", text))
    stage_done()
    module = tvm.IRModule({**functions, "run": entry.get(), "description": describe.get()})
    # TVM's other passes would spend seconds on unrolled code, for what LLVM does anyway.
    passes = tirx.transform
    module = passes.BindTarget(target.with_host(target))(module)
    for lower in (passes.MakePackedAPI(), passes.LowerTVMBuiltin(), passes.LowerIntrin()):
        module = lower(module)
    stage_done()
    return tvm.get_global_func("target.build.llvm")(module, target)


@contextmanager
def _function(symbol: str | None = None) -> Iterator[Any]:
    with IRBuilder() as builder, tir.prim_func(is_private=symbol is None, s_tir=True):
        if symbol:
            tir.func_attr({"global_symbol": symbol})
        yield builder


def _kernel(kernel: Kernel, tuning: Tuning) -> Any:
    name, *settings = kernel
    with _function() as builder:
        tir.func_ret(tvm.ir.PrimType("int32"))  # The scope below passes a status on.
        arguments, call, number = (tir.arg("a", tirx.Var("a", "int64")) for _ in range(3))
        # This keeps LLVM from merging all kernels into one function, and gives profilers their names.
        with tir.attr(0, "compute_scope", tirx.StringImm(str(name))):
            KERNELS[str(name)](Task(arguments, call, number, tuning), *settings)
        tir.Return(tirx.const(0, "int32"))
    return builder.get()
