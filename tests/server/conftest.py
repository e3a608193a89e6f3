import pytest
from servers import TEMPLATE, serving

import infermux
from infermux_conformance.diffusion import write_diffusion
from infermux_conformance.encoder_checkpoint import write_embedder, write_reranker
from infermux_conformance.voice import write_voice
from infermux_conformance.whisper_checkpoint import write_whisper_checkpoint

# With tools, and a switch that opens the reasoning.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_whisper_checkpoint(folder / "whisper")
    write_voice(folder / "voice")
    write_diffusion(folder / "painter")
    write_embedder(folder / "embedder")
    write_reranker(folder / "reranker")
    return folder


@pytest.fixture(scope="session")
def server(models, checkpoint):
    """With a model for every route."""
    flags = ["--transcriber", "./whisper", "--speaker", "./voice", "--painter", "./painter"]
    flags += ["--embedder", "./embedder", "--reranker", "./reranker"]
    with serving(models, checkpoint, *flags, "--chat-template", TEMPLATE) as running:
        yield running


@pytest.fixture(scope="session")
def engine(checkpoint):
    """What the server's replies must equal."""
    settings = {"backend": "onnxruntime", "weights": "float32", "threads": 1}
    with infermux.load(checkpoint, session={"chat_template": TEMPLATE}, **settings) as loaded:
        yield loaded
