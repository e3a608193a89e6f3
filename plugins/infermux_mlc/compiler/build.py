"""From a job to machine code."""

from collections.abc import Callable
from typing import Any

import attrs
import tvm
from tvm import relax

from infermux_mlc.compiler.cpu.kernels import CpuKernels
from infermux_mlc.compiler.cpu.matmul import Tuning
from infermux_mlc.compiler.graph import build_module
from infermux_mlc.compiler.kernels import Kernels
from infermux_mlc.job import Job
from infermux_mlc.program import MAX_ROWS, MAX_TOKENS


def build(job: Job, stage_done: Callable[[], object]) -> Any:
    """An executable that is ready to be linked."""
    target = tvm.target.Target(job.target.device, host=job.target.host)
    kernels = _kernels(job, target)
    with target, tvm.transform.PassContext(opt_level=3, **kernels.pass_options):
        module = kernels.schedule(build_module(job.program, kernels, _metadata(job)))
        stage_done()
        # Not TVM's default: it would turn each reshape, which is free, into a kernel that copies.
        lower = tvm.transform.Sequential(
            [
                relax.transform.RemovePurityChecking(),
                relax.transform.CallTIRRewrite(),
                relax.transform.StaticPlanBlockMemory(),
                relax.transform.LowerAllocTensor(),
                relax.transform.LowerRuntimeBuiltin(),
                relax.transform.VMShapeLower(),
                relax.transform.AttachGlobalSymbol(),
            ]
        )
        module = lower(module)
        stage_done()
        return relax.build(module, target, relax_pipeline=None)


def _kernels(job: Job, target: Any) -> Kernels:
    if job.program.layout == "cpu":
        return CpuKernels(Tuning.choose(job.target.cpu_features, job.activations))
    from infermux_mlc.compiler.gpu import GpuKernels  # TVM's GPU rules are slow to import.

    return GpuKernels(target)


def _metadata(job: Job) -> dict[str, Any]:
    return {
        "params": [attrs.asdict(parameter) for parameter in job.program.parameters],
        "kv_state_kind": "kv_cache",
        "context_window_size": -1,
        "sliding_window_size": -1,
        "prefill_chunk_size": MAX_TOKENS,
        "max_batch_size": MAX_ROWS,
        "program": job.program.digest,
        "activations": job.activations,
        "cpu_features": job.target.cpu_features,
    }
