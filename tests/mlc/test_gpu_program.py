"""A GPU's program and packed weights, run on the CPU, since CI has no GPU that TVM can use."""

import attrs
import numpy as np
import pytest
from mlc_rounding import logprobs_with_rounded_weights

from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_mlc import engine
from infermux_mlc.compiler import build
from infermux_mlc.compiler.cpu.kernels import CpuKernels
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.compiler.gpu.attention import split
from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.convert import converter as convert
from infermux_mlc.convert.operations import record
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.job import Job

IDS = list(range(60, 100))


class Unscheduled(GpuKernels):
    """Attention is written for a GPU's threads, so the CPU's stands in."""

    slides = True

    def __init__(self, job, target):
        self.pass_options = CpuKernels.pass_options

    def cache(self, heads):
        return attrs.evolve(CpuKernels(Tuning.choose((), "float32")).cache(heads), split=split(heads))

    def schedule(self, module):
        return module


@pytest.fixture
def load_as_for_a_gpu(load, tmp_path, monkeypatch):
    def library_for(request, folder):
        job = Job(program=folder.program, target=target_of(request.device), activations="float32")
        build.build(job, lambda: None).export_library(str(tmp_path / "model.so"))
        return tmp_path / "model.so"

    monkeypatch.setattr(
        convert, "record", lambda model, weights, _, write: record(model, weights, "gpu", write)
    )
    monkeypatch.setattr(build, "_kernels", Unscheduled)
    monkeypatch.setattr(engine, "library_for", library_for)
    monkeypatch.setattr(engine, "_require_runnable", lambda *_: None)
    return lambda model, weights: load(model, weights=weights, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize(
    ("config", "weights"),
    [(FAMILIES["gemma3"], "float32"), ({"attention_bias": True, "tie_word_embeddings": True}, "int4")],
    ids=["gemma3", "llama"],
)
def test_it_gives_the_reference_logprobs(load_as_for_a_gpu, config, weights, tmp_path):
    model = write_checkpoint(tmp_path / "model", **config)
    expected = logprobs_with_rounded_weights(model, weights, "gpu", IDS, tmp_path)
    with load_as_for_a_gpu(model, weights) as loaded:
        session = loaded.create_session()
        np.testing.assert_allclose(session.next_logprobs(IDS), expected, atol=0.002)
        for end in (38, 39):  # A prompt's last row, and then a lone token, have kernels of their own.
            session.add_tokens(IDS[len(session.token_ids) : end])
            (step,) = session.predict(max_new_tokens=1, logprobs=5, ignore_eos=True).logprobs
            session.rewind(end)
            ids, values = zip(*step.top, strict=True)
            np.testing.assert_allclose(values, expected[end - 1, list(ids)], atol=0.002)
