"""These tests are for a machine without a GPU or an NPU, prepared by `.ci/install-devices`."""

import functools

import numpy as np
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def load(checkpoint, cache_dir):
    return functools.partial(infermux.load, model=checkpoint, cache_dir=cache_dir, self_check=False)


@pytest.fixture
def webgpu(load):
    return functools.partial(load, backend="onnxruntime", device="webgpu", allow_emulation=True)


@pytest.fixture
def npu(load):
    return functools.partial(load, backend="openvino", device="npu", allow_emulation=True)


@pytest.fixture
def ids():
    return np.random.default_rng(0).integers(60, 90, 1500).tolist()


@pytest.fixture
def divergence(load, checkpoint):
    """The mean KL from the reference over `tail`, which follows the session's own tokens."""

    def measure(session, tail, model=checkpoint):
        with load(model=model, backend="reference") as reference, reference.create_session() as twin:
            if session.token_ids:
                twin.add_tokens(session.token_ids)
            expected = twin.next_logprobs(tail)
        return (np.exp(expected) * (expected - session.next_logprobs(tail))).sum(axis=-1).mean()

    return measure
