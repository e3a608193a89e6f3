"""These tests need llama-cpp-python, and llama.cpp's source: see `.ci/install-llama-cpp`."""

import os
from pathlib import Path

import pytest

from infermux_llamacpp.writing import write_gguf


@pytest.fixture(scope="session")
def source():
    return Path(os.environ["LLAMA_CPP_SOURCE"])


@pytest.fixture(scope="session")
def gguf_file(checkpoint, tmp_path_factory):
    return write_gguf(checkpoint, tmp_path_factory.mktemp("gguf") / "tiny.gguf")
