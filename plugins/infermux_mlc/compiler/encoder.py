"""`python -m infermux_mlc.compiler.encoder JOB.json LIBRARY`: a function for each kind of node."""

import json
import sys
from pathlib import Path

import cattrs
import tvm

from infermux_mlc.compiler.build import target_for
from infermux_mlc.compiler.cpu.kernels import CpuKernels
from infermux_mlc.compiler.cpu.self_attention import self_attention
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.compiler.kernels import PrimFunc
from infermux_mlc.format.job import STAGE_DONE, Job
from infermux_mlc.format.kernel_names import kernel_names
from infermux_mlc.format.program import Heads, Node


def _kernel(node: Node, heads: Heads, kernels: CpuKernels) -> PrimFunc:
    if node.operation.endswith("self_attention"):
        return self_attention(node, heads)
    if node.operation == "rotate":
        return kernels.rotate(node, heads, one_row=False)
    return kernels.operation(node, one_row=False)


def main(job_file: str, library: str) -> None:
    job = cattrs.structure(json.loads(Path(job_file).read_bytes()), Job)
    kernels, target = CpuKernels(Tuning.choose(job.target.cpu_features, job.activations)), target_for(job)
    nodes = dict(zip(kernel_names(job.program), job.program.nodes, strict=True))
    functions = {
        name: _kernel(node, job.program.heads, kernels).with_attr("global_symbol", name)
        for name, node in nodes.items()
        if name
    }
    print(STAGE_DONE, flush=True)
    with target, tvm.transform.PassContext(opt_level=3, **kernels.pass_options):
        module = tvm.tirx.build(tvm.IRModule(functions), target)
    print(STAGE_DONE, flush=True)
    module.export_library(library)
    print(STAGE_DONE, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
