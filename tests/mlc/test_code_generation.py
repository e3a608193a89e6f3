"""Code for the devices that CI lacks. It is generated, and not run."""

import json
import re

import attrs
import cattrs
import pytest

import infermux
from infermux.plugin import Device
from infermux_mlc.compiler.build import build
from infermux_mlc.devices import target_of
from infermux_mlc.job import Job, Target
from infermux_mlc.program import Program

LIMITS = {"max_num_threads": 256, "max_threads_per_block": 256, "max_shared_memory_per_block": 32768}
GPUS = {"metal": {"thread_warp_size": 32}, "cuda": {"arch": "sm_80"}}


@pytest.fixture
def program(converted, checkpoint):
    def program(weights, layout):
        config = json.loads((converted(checkpoint, weights=weights) / "mlc-chat-config.json").read_bytes())
        return attrs.evolve(cattrs.structure(config["infermux"]["program"], Program), layout=layout)

    return program


def build_for_gpu(program, kind):
    target = attrs.evolve(
        target_of(Device(name="cpu", kind="cpu")), device={"kind": kind} | LIMITS | GPUS[kind]
    )
    return build(Job(program=program, target=target, activations="float32"), lambda: None)


@pytest.mark.parametrize("weights", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize("kind", GPUS)
def test_gpu_code_is_generated(program, kind, weights, load, converted, checkpoint, tmp_path):
    executable = build_for_gpu(program(weights, "gpu"), kind)

    (host,) = executable.mod.imports
    (module,) = host.imports
    assert module.kind == kind
    source = module.inspect_source()
    for name in ("embedding", "linear", "norm", "silu", "batch_decode", "batch_prefill"):
        assert re.search(rf"\b{name}\w*_kernel", source), name
    assert bool(re.search(r"\bhalf\* ", source)) == (weights == "float16")
    assert ("(uint)15" in source) == (weights == "int4")

    executable.export_library(library := str(tmp_path / "gpu.so"))
    with pytest.raises(infermux.ModelError, match=rf"(?s)(another device|compiled for {kind}).*model_lib"):
        load(converted(checkpoint, weights=weights), model_lib=library)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "activations", "instruction"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", (), "float32", r"fmla\s+v\d+\.4s"),
        ("x86_64-linux-gnu", "skylake-avx512", ("avx512bw",), "int16", r"vpmaddwd\s.*%zmm"),
    ],
)
def test_other_cpus_get_vector_code(program, triple, cpu, features, activations, instruction):
    machine = {"kind": "llvm", "mtriple": triple, "mcpu": cpu}
    target = Target(device=machine, host=machine, cpu_features=features)

    executable = build(
        Job(program=program("int4", "cpu"), target=target, activations=activations), lambda: None
    )

    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))
