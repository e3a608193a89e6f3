"""Code for the GPUs that CI lacks is generated and not run. `test_gpu_program.py` runs it on the CPU."""

import itertools
import re
from unittest.mock import Mock

import attrs
import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.s_tir import dlight

import infermux
from infermux.plugin import Device
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES, SLIDING_WINDOW
from infermux_mlc.compiler.gpu import library
from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.folder import read_folder
from infermux_mlc.format.job import GpuJob
from infermux_mlc.format.program import Heads, Node

LIMITS = {"max_num_threads": 256, "max_threads_per_block": 256, "max_shared_memory_per_block": 32768}
GPUS = {"metal": {"thread_warp_size": 32}, "cuda": {"arch": "sm_80"}}
HEADS = Heads(queries=4, keys=2, size=16)


@pytest.fixture(scope="module")
def program(converted, tmp_path_factory):
    """One layer with head norms and a window, in which each type of weights occurs."""
    gemma = write_checkpoint(tmp_path_factory.mktemp("gemma"), **FAMILIES["gemma3"], num_hidden_layers=1)
    program = read_folder(converted(gemma)).program
    formats = itertools.cycle(["int8", "int4", "float16", "float32"])
    packings = {node.weights: node.packing for node in program.nodes if node.packing}
    packings = {
        name: attrs.evolve(packing, format=next(formats), kind=None) for name, packing in packings.items()
    }
    nodes = tuple(attrs.evolve(node, packing=packings.get(node.weights)) for node in program.nodes)
    return attrs.evolve(program, nodes=nodes, layout="gpu")


@pytest.mark.parametrize("kind", GPUS)
def test_gpu_code_is_generated(program, kind, load, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "build_module", spy := Mock(wraps=library.build_module))
    device = {"kind": kind} | LIMITS | GPUS[kind]
    target = attrs.evolve(target_of(Device(name="cpu", kind="cpu")), device=device)

    executable = library.build(GpuJob(program=program, target=target), lambda: None)

    (host,) = executable.mod.imports
    (module,) = host.imports
    assert module.kind == kind
    source = module.inspect_source()
    for name in ("embedding", "linear", "norm", "gelu_tanh", "rotate", "batch_decode", "batch_prefill"):
        assert re.search(rf"\b{name}\w*_kernel", source), name
    for sign_of_weights in ("half* ", "(uint)15", "(uint)255"):
        assert sign_of_weights in source
    assert spy.call_args.args[2]["sliding_window_size"] == SLIDING_WINDOW  # The decoder stays within it.

    executable.export_library(path := str(tmp_path / "gpu.so"))
    with pytest.raises(infermux.ModelError, match=rf"(?s)(another device|compiled for {kind}).*model_lib"):
        load(folder, model_lib=path)


def run_on_the_cpu(function, inputs, shape):
    module = tvm.tirx.build(function.with_attr("global_symbol", "main"), "llvm")
    tensors = [tvm.runtime.tensor(array) for array in (*inputs, np.full(shape, np.nan, np.float32))]
    module["main"](*tensors)
    return tensors[-1].numpy()


def test_a_lone_rows_partial_rotation_survives_its_schedule():
    """Its threads run here as loops. Fusing them is what lets TVM mistake the indices."""
    node = Node(operation="rotate", width=128, rotary_size=12, scale=0.3)
    function = GpuKernels(tvm.target.Target("llvm")).rotate(node, HEADS, one_row=True)
    with tvm.target.Target({"kind": "metal"} | LIMITS):
        scheduled = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(tvm.IRModule({"main": function}))[
            "main"
        ]

    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    looped = scheduled.with_body(tirx.stmt_functor.ir_transform(scheduled.body, None, serial, ["tirx.For"]))
    inputs = [np.random.default_rng(0).normal(0, 2, shape).astype("f4") for shape in ((1, 8, 16), (1, 1, 12))]

    actual, expected = (run_on_the_cpu(kernel, inputs, (1, 8, 16)) for kernel in (looped, function))

    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)
