"""What concerns every built-in backend but cannot ship in the suite: real models, and other checkpoints."""

import pytest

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
