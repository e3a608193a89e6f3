"""What concerns every built-in backend but cannot ship in the suite: real models, and other checkpoints."""

import functools

import pytest

import infermux

RUNTIMES = ["mlc", "onnxruntime", "openvino"]


@pytest.fixture(params=["reference", *RUNTIMES])
def backend(request):
    return request.param


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    """A backend that converts checkpoints."""
    return request.param


@pytest.fixture(scope="session")
def data(pytestconfig):
    return pytestconfig.rootpath / "tests/data"


@pytest.fixture(scope="module")
def prose(data):
    @functools.cache
    def in_float32(model, count):
        """The text's first tokens, with their log-probabilities."""
        with infermux.load(model, backend="reference") as engine:
            ids = engine.tokenizer.encode((data / "prose.txt").read_text(encoding="utf-8"))[:count]
            return ids, engine.create_session().next_logprobs(ids)

    return in_float32
