"""The CPU's matrix product alone, with each set of instructions that this CPU has, and others' code."""

import re

import attrs
import numpy as np
import pytest
from mlc_kernels import HERE, compiled, plan_on_rows, runner, without

from infermux.plugin import BlockFormat, Blocks, Matrix, StoredBlocks
from infermux_mlc.convert.matrices import Matrices
from infermux_mlc.convert.panels import lay_out
from infermux_mlc.convert.parts import to_panels
from infermux_mlc.convert.spreading import _hadamard
from infermux_mlc.cpu.products import add_linear, factors_of
from infermux_mlc.format.panels import WEIGHT_NORM
from infermux_mlc.format.program import Packing

KINDS = ["float32", "float16", "spread8", "spread4", "blocks8", "blocks4", "offset8", "offset4", "rows8"]
WIDE, VNNI = ("avx512bw", "avx512vnni"), ("avx512vnni", "avxvnni")
# What each needs, what it must do without, and its inputs.
WAYS = {
    "portable": ((), (*WIDE, "avx2", "ssse3", "neon"), "float32"),
    "floats": ((), (), "float32"),
    "int16": (("avx2",), (), "int16"),
    "avx2": (("avx2",), (*WIDE, *VNNI), "int8"),
    "avx512": (("avx512bw",), VNNI, "int8"),
    "avx-vnni": (("avxvnni",), WIDE, "int8"),
    "avx512-vnni": (WIDE, (), "int8"),
    "sdot": (("dotprod",), ("i8mm",), "int8"),
    "smmla": (("i8mm",), (), "int8"),
}
WAYS = {name: way for name, way in WAYS.items() if set(way[0]) <= set(HERE.cpu_features)}
# Of a result's standard deviation: the error of rounded weights, and that of rounded inputs.
WEIGHT_ERRORS = {"spread8": 0.009, "spread4": 0.13, "rows8": 0.012, "float16": 5e-4}
INPUT_ERRORS = {"float32": 1e-5, "int16": 5e-5, "int8": 0.013}


def matrix_of(kind, outputs, inputs, rng):
    """The exact weights, their packing, and their tensors."""
    weights, blocks, tensors = rng.normal(0, 1, (outputs, inputs)).astype(np.float32), None, {}
    if kind.startswith(("blocks", "offset")):
        form = BlockFormat(bits=int(kind[-1]), group_size=32, has_offsets=kind.startswith("offset"))
        half = 2 ** (form.bits - 1)
        codes = rng.integers(-half, half, (outputs, inputs // 32, 32), np.int8)
        scales, offsets = (
            rng.normal(0, x, codes.shape[:2]).astype("f2").astype("f4") for x in (2 / half, 0.3)
        )
        stored = Blocks(codes=codes, scales=scales, offsets=offsets if form.has_offsets else None)
        weights = (codes * scales[..., None] + offsets[..., None] * form.has_offsets).reshape(weights.shape)
        blocks = StoredBlocks(format=form, load=lambda: stored)
    sample = rng.normal(0, 1, (40, inputs)).astype(np.float32)
    matrix = Matrix(
        name="w", shape=weights.shape, load=lambda: weights, blocks=blocks, sample_inputs=lambda: sample
    )
    setting = kind if kind.startswith("float") else f"int{kind[-1]}"
    packing = Matrices(setting, "cpu", tensors.__setitem__, in_panels=kind != "rows8").add(matrix)
    if kind == "rows8":
        tensors = {"w.panels": to_panels(list(tensors.values()), packing)}
    assert packing.panels.kind == kind
    return weights, packing, tensors


def product(packing):
    return plan_on_rows(
        lambda schedule, x, out: add_linear(schedule, "w", packing, x, out), packing.inputs, packing.outputs
    )


def runner_for(way, plans):
    _, lacking, activations = WAYS[way]
    return runner(plans, target=without(*lacking), activations=activations)


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_and_size_is_right_and_no_row_depends_on_another(way):
    rng = np.random.default_rng(0)
    sizes = [(kind, 150, 384) for kind in KINDS] + [
        ("spread8", 45, 590),
        ("float32", 5, 3),
        ("offset4", 9, 96),
    ]
    matrices = [matrix_of(*size, rng) for size in sizes]
    run = runner_for(way, plans := [product(packing) for _, packing, _ in matrices])
    for (kind, _, inputs), (weights, _, tensors), plan in zip(sizes, matrices, plans, strict=True):
        x = rng.normal(0, 1, (107, inputs)).astype(np.float32)
        x[0], x[1] = 1, 0

        together = run(plan, x, tensors)

        expected = x.astype(np.float64) @ weights.T
        error = np.sqrt(np.square(together - expected).mean()) / expected.std()
        inputs_error = INPUT_ERRORS[WAYS[way][2]] if not kind.startswith("float") else INPUT_ERRORS["float32"]
        assert error < np.hypot(WEIGHT_ERRORS.get(kind, 0), inputs_error), kind
        assert abs(together - expected).max() < 8 * error * expected.std() + 1e-4, kind
        for count in range(1, 10):
            np.testing.assert_array_equal(run(plan, x[-count:], tensors), together[-count:], kind)


@pytest.mark.parametrize("way", WAYS)
def test_no_sum_overflows_where_inputs_line_up_with_weights(way):
    """Such sums are the largest that the bounds on norms allow: flat, in pairs, and in single peaks."""
    rng, packing = np.random.default_rng(0), Packing(outputs=64, inputs=256, format="int8", kind="spread8")
    codes = rng.choice([-1, 1], (64, 256)) * (WEIGHT_NORM // 4)
    codes[:16] = abs(codes[:16])
    codes[16:32] = np.sign(codes[16:32]) * 127 * (np.arange(256) % 32 < 2)
    codes[32:40] = 127 * (np.arange(256) % 32 == 0)
    ones = np.full((64, 1), np.float32(1).view(np.uint32) >> 16, np.uint16)
    tensors = {"w.panels": lay_out(packing.panels, (codes + 128).astype(np.uint8), ones)}
    tensors["w.factors"] = np.full(256, 1 / 256, np.float32)
    spread = np.concatenate([codes, -codes]).astype(np.float32)

    actual = runner_for(way, [plan := product(packing)])(plan, spread @ _hadamard(256), tensors)

    np.testing.assert_allclose(actual, spread @ codes.T, atol=0.02 * abs(spread @ codes.T).max())


def test_a_table_gives_the_rows_that_its_product_multiplies_by():
    rng = np.random.default_rng(0)
    matrices = [matrix_of(kind, 70, 96, rng) for kind in KINDS]

    def lookup(packing):
        kernel, table = ("embedding", packing.panels.kind, 96), ("w.panels", factors_of("w", packing))
        return plan_on_rows(
            lambda schedule, x, out: schedule.for_each_row(x.rows, kernel, *table, out), 1, 96
        )

    plans = [(lookup(packing), product(packing)) for _, packing, _ in matrices]
    run = runner([plan for pair in plans for plan in pair])
    for (_, _, tensors), (rows, columns) in zip(matrices, plans, strict=True):
        expected = run(columns, np.eye(96, dtype=np.float32), tensors).T
        np.testing.assert_allclose(run(rows, np.zeros((70, 1), np.float32), tensors), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "features", "activations", "instructions"),
    [
        ("cortex-a72", "neon", "float32", [r"fmla\s+v\d+\.4s"]),
        ("neoverse-n1", "neon dotprod", "int8", [r"sdot\s+v\d+\.4s", r"tbl\s"]),
        ("neoverse-v2", "neon dotprod i8mm", "int8", [r"smmla\s+v\d+\.4s", r"sdot\s"]),
        ("haswell", "ssse3 avx2", "int8", [r"vpmaddubsw\s.*%ymm", r"vpshufb\s.*%ymm"]),
        ("skylake-avx512", "ssse3 avx2 avx512bw", "int8", [r"vpmaddubsw\s.*%zmm"]),
        ("cascadelake", "ssse3 avx2 avx512bw avx512vnni", "int8", [r"vpdpbusd\s.*%zmm"]),
        ("cascadelake", "ssse3 avx2 avx512bw avx512vnni", "int16", [r"vpdpwssd\s.*%zmm"]),
        (
            "icelake-server",
            "ssse3 avx2 avx512bw avx512vnni",
            "int8",
            [r"prefetcht0\s+65536\(", r"prefetcht0\s+69632\("],
        ),
        ("znver4", "ssse3 sse4a avx2 avx512bw avx512vnni", "int8", [r"prefetcht1\s"]),
        ("alderlake", "ssse3 avx2 avxvnni", "int8", [r"vpdpbusd\s.*%ymm"]),
    ],
)
def test_other_cpus_get_their_instructions(cpu, features, activations, instructions):
    triple = "aarch64-linux-gnu" if "neon" in features else "x86_64-linux-gnu"
    target = attrs.evolve(
        HERE, host={"kind": "llvm", "mtriple": triple, "mcpu": cpu}, cpu_features=features.split()
    )
    assembly = compiled([("matmul", "spread4", 256)], target, activations).inspect_source("asm")
    for instruction in instructions:
        assert re.search(instruction, assembly)


@pytest.mark.parametrize(
    ("shape", "kind"), [((2048, 2048), "spread4"), ((2048, 1024), "spread8"), ((2112, 2048), "spread8")]
)
def test_a_sensitive_matrix_keeps_8_bits_unless_it_is_a_wide_one_of_a_layer(shape, kind):
    weights = np.random.default_rng(0).normal(0, 1, shape).astype(np.float32)
    matrix = Matrix(
        name="w", shape=shape, load=lambda: weights, sensitive=True, sample_inputs=lambda: weights[:8]
    )
    matrices = Matrices("int4", "cpu", lambda *_: None, in_panels=True, vocab_size=2112)
    assert matrices.add(matrix).kind == kind
