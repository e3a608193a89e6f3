import pytest

import infermux
from infermux_conformance.encoder_checkpoint import write_embedder, write_reranker


@pytest.fixture(scope="package")
def embedder_folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="package")
def reranker_folder(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="package")
def embedder(embedder_folder):
    with infermux.load_embedder(embedder_folder, backend="reference") as loaded:
        yield loaded


@pytest.fixture(scope="package")
def reranker(reranker_folder):
    with infermux.load_reranker(reranker_folder, backend="reference") as loaded:
        yield loaded
