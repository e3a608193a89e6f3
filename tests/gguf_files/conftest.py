import pytest

from infermux_llamacpp.writing import write_gguf


@pytest.fixture(scope="session")
def gguf_file(checkpoint, tmp_path_factory):
    return write_gguf(checkpoint, tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf")
