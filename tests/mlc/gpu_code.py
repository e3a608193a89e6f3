"""The GPU's kernels in the real shapes of each family. No GPU is needed, so none of them runs."""

import re

import pytest
import tvm

from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.devices import cuda
from infermux_mlc.format.program import Heads, Node, Packing

# From each model's config.json: hidden size, feed-forward size, query heads, key heads, and head size.
SHAPES = {
    "Llama-3.1-8B, Mistral-7B, Ministral-3-8B": (4096, 14336, 32, 8, 128),
    "SmolLM2-135M": (576, 1536, 9, 3, 64),
    "SmolLM3-3B": (2048, 11008, 16, 4, 128),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128),
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128),
    "Phi-3-mini": (3072, 8192, 32, 32, 96),
    "gemma-3-1b": (1152, 6912, 4, 1, 256),
    "granite-4.0-350m": (1024, 2048, 16, 4, 64),
}
LIMITS = {"max_num_threads": 256, "max_threads_per_block": 256, "max_shared_memory_per_block": 32768}
METAL = tvm.target.Target({"kind": "metal", "thread_warp_size": 32} | LIMITS, host="llvm")
TARGETS = {
    "metal": METAL,
    "vulkan": tvm.target.Target({"kind": "vulkan"} | LIMITS, host="llvm"),
    "cuda": tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm"),
}


def source_of(shape, target, language):
    """The kernels whose schedule depends on the shape."""
    hidden, inner, queries, keys, size = shape
    kernels = GpuKernels(target)
    with target, tvm.transform.PassContext(**kernels.pass_options):
        cache = kernels.cache(Heads(queries=queries, keys=keys, size=size))
        functions = [cache.prefill_new, cache.prefill_cached, cache.decode]
        for weights, one_row in (("int4", True), ("int8", False)):
            node = Node(
                operation="linear",
                width=hidden,
                packing=Packing(outputs=hidden, inputs=inner, format=weights),
            )
            functions.append(kernels.operation(node, one_row=one_row))
        named = {f"kernel{n}": x.with_attr("global_symbol", f"kernel{n}") for n, x in enumerate(functions)}
        scheduled = kernels.schedule(tvm.IRModule(named))
    with language, tvm.transform.PassContext(**kernels.pass_options):
        return tvm.tirx.build(scheduled, language).imports[0].inspect_source()


@pytest.mark.parametrize("kind", ["metal", "vulkan"])
@pytest.mark.parametrize("model", SHAPES)
def test_the_kernels_fit_32_kb_of_shared_memory(model, kind):
    """This TVM writes no SPIR-V, so Vulkan's schedules are read as Metal too."""
    source = source_of(SHAPES[model], TARGETS[kind], METAL)
    kernels = source.split("kernel void")[1:]
    arrays = [re.findall(r"threadgroup (\w+?)(\d?) \w+\[(\d+)\]", kernel) for kernel in kernels]
    sizes = {"float": 4, "int": 4, "uint": 4, "half": 2, "uchar": 1}
    used = [sum(sizes[name] * int(lanes or 1) * int(count) for name, lanes, count in each) for each in arrays]
    assert 4096 < max(used) <= LIMITS["max_shared_memory_per_block"]


@pytest.mark.parametrize("model", SHAPES)
def test_nvrtc_compiles_the_kernels(model):
    cuda.require_compiler()
    source = source_of(SHAPES[model], TARGETS["cuda"], TARGETS["cuda"])
    assert cuda.compile_source(source, "sm_80").startswith(b"\x7fELF")
