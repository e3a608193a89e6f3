"""A GPU's program and packed weights, run on the CPU, since CI has no GPU that TVM can use."""

import numpy as np
import pytest
from mlc_rounding import logprobs_with_rounded_weights
from tvm.relax.frontend.nn.llm import kv_cache

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_mlc import engine
from infermux_mlc.compiler.gpu import attention, library
from infermux_mlc.compiler.gpu.kernels import CacheKernels, GpuKernels
from infermux_mlc.convert import converter
from infermux_mlc.convert.converter import record
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.job import GpuJob
from infermux_mlc.format.program import PAGE

IDS = list(range(60, 100))


class Unscheduled(GpuKernels):
    """Attention is written for a GPU's threads, so TVM's own for the CPU stands in."""

    def cache(self, heads):
        keys, queries, size = heads.keys, heads.queries, heads.size
        return CacheKernels(
            append=kv_cache._kv_cache_transpose_append(keys, size, "float32"),
            prefill_new=kv_cache._attention_prefill_ragged_cpu(keys, queries, size, size, "float32", {}),
            prefill_cached=kv_cache._attention_prefill_cpu(keys, queries, size, "float32", False, {}),
            decode=kv_cache._attention_decode_cpu(keys, queries, size, "float32", False, {}),
            merge=kv_cache._merge_state_inplace_cpu("float32"),
            split=attention.split(heads),
            copy_page=kv_cache._copy_single_page_cpu(keys, PAGE, size, "float32"),
        )

    def schedule(self, module):
        return module


@pytest.fixture
def load_as_for_a_gpu(load, tmp_path, monkeypatch):
    def library_for(request, folder):
        job = GpuJob(program=folder.program, target=target_of(request.device))
        library.build(job, lambda: None).export_library(str(tmp_path / "model.so"))
        return tmp_path / "model.so"

    def record_for_a_gpu(model, weights, layout, write, in_panels):
        return record(model, weights, "gpu", write, in_panels=False)

    monkeypatch.setattr(converter, "record", record_for_a_gpu)
    monkeypatch.setattr(library, "GpuKernels", Unscheduled)
    monkeypatch.setattr(engine, "library_for", library_for)
    monkeypatch.setattr(engine, "_require_runnable", lambda *_: None)
    return lambda model, weights: load(model, weights=weights, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (FAMILIES["gemma3"] | {"sliding_window": 64}, "float32"),
        (FAMILIES["phi4"] | {"sliding_window": 64}, "float32"),
        ({"attention_bias": True, "tie_word_embeddings": True}, "int4"),
    ],
    ids=["gemma3", "partial rotation", "llama"],
)
def test_it_gives_the_reference_logprobs(load_as_for_a_gpu, config, weights, tmp_path):
    model = write_checkpoint(tmp_path / "model", **config)
    expected = logprobs_with_rounded_weights(model, weights, IDS, tmp_path)
    with load_as_for_a_gpu(model, weights) as loaded:
        session = loaded.create_session()
        np.testing.assert_allclose(session.next_logprobs(IDS), expected, atol=0.002)
        for end in (38, 39):  # A prompt's last row, and then a lone token, have kernels of their own.
            session.add_tokens(IDS[len(session.token_ids) : end])
            (step,) = session.predict(max_new_tokens=1, logprobs=5, ignore_eos=True).logprobs
            session.rewind(end)
            ids, values = zip(*step.top, strict=True)
            np.testing.assert_allclose(values, expected[end - 1, list(ids)], atol=0.002)


def test_operations_that_only_the_cpu_has_are_refused_by_name(load_as_for_a_gpu, tmp_path):
    model = write_checkpoint(tmp_path / "model", **NEWER_FAMILIES["qwen3.5-moe"])
    with pytest.raises(
        infermux.UnsupportedFeatureError, match=r"convolution, delta_rule, experts.*device='cpu'"
    ):
        load_as_for_a_gpu(model, "int8")
