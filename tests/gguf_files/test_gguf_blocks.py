"""Quantised files are not rounded a second time."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import infermux
from infermux.models.gguf import blocks
from infermux_llamacpp.writing import write_gguf

IDS = list(range(60, 100))


@pytest.mark.parametrize(
    "kind", [kind for kind in Type if blocks.format_of(kind)], ids=lambda kind: kind.name
)
def test_blocks_hold_the_files_values(kind):
    rows = np.random.default_rng(0).integers(256, size=(400, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    rows[0] = 0
    largest = np.abs(blocks.to_floats(rows, kind)).max(axis=1)
    rows = rows[(largest < 1e9) & ((largest > 1e-9) | (largest == 0))]  # Random scales may be anything.
    values, form = blocks.to_floats(rows, kind), blocks.format_of(kind)
    found = blocks.to_blocks(rows, values, kind)
    offsets = found.offsets if form.has_offsets else np.zeros_like(found.scales)
    again = (found.codes * found.scales[..., None] + offsets[..., None]).reshape(values.shape)
    assert len(rows) > 50
    assert (np.abs(again - values) <= 1e-6 * np.abs(values).max(axis=1, keepdims=True)).all()
    assert -(1 << form.bits - 1) <= found.codes.min() <= found.codes.max() < 1 << form.bits - 1


def logprobs(model, **settings):
    with infermux.load(model, device="cpu", **settings) as engine:
        return engine.create_session().next_logprobs(IDS)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_a_backend_keeps_the_values(checkpoint, backend, kind, tmp_path):
    file = write_gguf(checkpoint, tmp_path / "model.gguf", kind)
    exact, settings = logprobs(file, backend="reference"), {"activation_data_type": "float32"}
    # OpenVINO's cache of 16 bits is the only rounding that is left.
    kept = np.abs(logprobs(file, backend=backend, **settings) - exact).mean()
    rounded = np.abs(logprobs(file, backend=backend, weights="int8", **settings) - exact).mean()
    assert kept < max(rounded / 5, 1e-5)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_backend_adds_the_offsets(checkpoint, backend, tmp_path):
    file = write_gguf(checkpoint, tmp_path / "model.gguf", "Q4_1")
    exact = logprobs(file, backend="reference")
    with infermux.load(file, backend=backend, device="cpu") as engine:
        assert engine.info.weights == "int4"
        assert (np.exp(exact) * (exact - engine.create_session().next_logprobs(IDS))).sum(-1).mean() < 0.01
