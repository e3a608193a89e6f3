"""From a job to a GPU's library, which has MLC's model-library interface."""

from collections.abc import Callable
from typing import Any

import attrs
import tvm
from tvm import relax

from infermux_mlc.compiler.gpu.graph import build_module
from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.devices import cuda
from infermux_mlc.format.job import GpuJob
from infermux_mlc.format.program import MAX_ROWS, MAX_TOKENS


def build(job: GpuJob, stage_done: Callable[[], object]) -> Any:
    """An executable that is ready to be linked."""
    target = tvm.target.Target(job.target.device, host=job.target.host | {"opt-level": 1})
    kernels = GpuKernels(target)
    tvm.register_global_func("tvm_callback_cuda_compile", cuda.compile_source, override=True)
    with target, tvm.transform.PassContext(opt_level=3, **kernels.pass_options):
        module = kernels.schedule(build_module(job.program, kernels, _metadata(job)))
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


def _metadata(job: GpuJob) -> dict[str, Any]:
    # The kernels know no window, so they are right only until a sequence outgrows it.
    windows = [node.window for node in job.program.nodes if node.window]
    return {
        "params": [attrs.asdict(parameter) for parameter in job.program.parameters],
        "kv_state_kind": "kv_cache",
        "context_window_size": -1,
        "sliding_window_size": min(windows, default=-1),
        "prefill_chunk_size": MAX_TOKENS,
        "max_batch_size": MAX_ROWS,
        "program": job.program.digest,
        "cpu_features": job.target.cpu_features,
    }
