"""The CPU's matrix product alone, for this CPU and for others."""

import re

import numpy as np
import pytest
from mlc_rounding import as_stored

from infermux.plugin import Device
from infermux_mlc.compiler.cpu.matmul import matmul
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.convert.matrices import pack
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.program import Packing

HERE = target_of(Device(name="cpu", kind="cpu"))
WAYS = [(weights, "float32", ()) for weights in ("float32", "float16", "int8", "int4")]
WAYS += [
    (weights, "int16", (feature,))
    for weights in ("int8", "int4")
    for feature in ("avx2", "avx512bw")
    if feature in HERE.cpu_features
]


@pytest.mark.parametrize(("weights", "activations", "features"), WAYS, ids=str)
def test_every_size_is_right_and_no_row_depends_on_another(run_kernel, weights, activations, features):
    run = run_kernel(matmul(weights, Tuning.choose(features, activations)), HERE.host)
    rng = np.random.default_rng(0)
    for outputs, inputs in [(5, 3), (32, 64), (45, 590)]:
        matrix, x = (rng.normal(0, 1, (count, inputs)).astype(np.float32) for count in (outputs, 19))
        matrix[0] = x[0] = 3  # The largest sums that the integers must hold.
        x[1] = 0
        parts = pack(matrix, Packing(outputs=outputs, inputs=inputs, format=weights), "cpu")

        (together,) = run([x[None], *parts], (1, len(x), outputs))

        expected = x.astype(np.float64) @ as_stored(matrix, weights).T
        error = (3e-4 if activations == "int16" else 1e-5) * inputs**0.5
        np.testing.assert_allclose(together, expected, atol=error, rtol=1e-5)
        for count in range(1, 10):
            (apart,) = run([x[None, -count:], *parts], (1, count, outputs))
            np.testing.assert_array_equal(apart, together[-count:])


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "activations", "instruction"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", (), "float32", r"fmla\s+v\d+\.4s"),
        ("x86_64-linux-gnu", "skylake-avx512", ("avx512bw",), "int16", r"vpmaddwd\s.*%zmm"),
        ("x86_64-linux-gnu", "cascadelake", ("avx512bw",), "int16", r"vpdpwssd\s.*%zmm"),
        ("x86_64-linux-gnu", "alderlake", ("avx2",), "int16", r"vpdpwssd\s.*%ymm"),
    ],
)
def test_other_cpus_get_their_instructions(run_kernel, triple, cpu, features, activations, instruction):
    machine = {"kind": "llvm", "mtriple": triple, "mcpu": cpu}
    run = run_kernel(matmul("int8", Tuning.choose(features, activations)), machine)
    assert re.search(instruction, run.assembly())
