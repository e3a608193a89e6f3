"""From a job to machine code."""

from collections.abc import Callable
from typing import Any

import attrs
import tvm
from tvm import relax

from infermux_mlc.compiler.cpu.kernels import CpuKernels
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.compiler.graph import build_module
from infermux_mlc.compiler.kernels import Kernels
from infermux_mlc.format.job import Job
from infermux_mlc.format.program import MAX_ROWS, MAX_TOKENS

# The kernels are vectorised and unrolled already, so LLVM's higher levels would only take time.
_LLVM_OPTIONS = {"opt-level": 1}


def build(job: Job, stage_done: Callable[[], object]) -> Any:
    """An executable that is ready to be linked."""
    target = target_for(job)
    kernels = _kernels(job, target)
    with target, tvm.transform.PassContext(opt_level=3, **kernels.pass_options):
        module = kernels.schedule(build_module(job.program, kernels, _metadata(job, kernels)))
        stage_done()
        # Not TVM's default: it would turn each reshape, which is free, into a kernel that copies.
        lower = tvm.transform.Sequential(
            [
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


def target_for(job: Job) -> Any:
    return tvm.target.Target(job.target.device, host=job.target.host | _LLVM_OPTIONS)


def _kernels(job: Job, target: Any) -> Kernels:
    if job.program.layout == "cpu":
        return CpuKernels(Tuning.choose(job.target.cpu_features, job.activations))
    from infermux_mlc.compiler.gpu.kernels import GpuKernels  # TVM's GPU rules are slow to import.

    return GpuKernels(target)


def _metadata(job: Job, kernels: Kernels) -> dict[str, Any]:
    # Kernels that know no window are right only until a sequence outgrows it.
    windows = [] if kernels.slides else [node.window for node in job.program.nodes if node.window]
    return {
        "params": [attrs.asdict(parameter) for parameter in job.program.parameters],
        "kv_state_kind": "kv_cache",
        "context_window_size": -1,
        "sliding_window_size": min(windows, default=-1),
        "prefill_chunk_size": MAX_TOKENS,
        "max_batch_size": MAX_ROWS,
        "program": job.program.digest,
        "activations": job.activations,
        "cpu_features": job.target.cpu_features,
    }
