"""Hybrids, experts and sliding windows as onnxruntime-genai's builder exports them load as they are."""

import runpy
import sys

import numpy as np
import pytest
import torch
from test_against_transformers import IDS, logprobs
from test_newer_families import in_transformers

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES

_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "truncate": False}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
# The builder takes only what the published checkpoints have.
CHANGES = {
    "qwen3.5": NEWER_FAMILIES["qwen3.5-multimodal"],
    "qwen3.5-moe": NEWER_FAMILIES["qwen3.5-moe-multimodal"],
    "lfm2": NEWER_FAMILIES["lfm2"] | {"conv_bias": False},
    "gpt-oss": NEWER_FAMILIES["gpt-oss"]
    | {"rope_scaling": _YARN, "swiglu_limit": 7.0, "sliding_window": 150},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_an_export_gives_transformers_log_probabilities(tmp_path, monkeypatch, name):
    folder, export = write_checkpoint(tmp_path / "checkpoint", **CHANGES[name]), tmp_path / "export"
    model, ids = in_transformers(folder), IDS * 2
    model.save_pretrained(folder)
    flags = ["-i", folder, "-o", export, "-c", tmp_path / "scratch", "-p", "fp32", "-e", "cpu"]
    monkeypatch.setattr(sys, "argv", ["builder", *map(str, flags)])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    expected = logprobs(model, input_ids=torch.tensor([ids]))

    with infermux.load(export, sequence_batch_size=16, threads=1) as engine:
        session = engine.create_session(temperature=0)
        np.testing.assert_allclose(session.next_logprobs(ids), expected, atol=1e-3, rtol=0)
        session.add_tokens(ids[:50])
        first, second = session.predict(max_new_tokens=12, num_responses=2).candidates
        assert first.token_ids == second.token_ids
        whole = logprobs(model, input_ids=torch.tensor([ids[:50] + first.token_ids[:-1]]))
        assert first.token_ids == whole[49:].argmax(axis=-1).tolist()
