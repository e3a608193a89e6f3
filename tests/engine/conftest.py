import pytest
from toy_decoder import ToyDecoder

import infermux
from infermux.plugin import DecoderEngine, read_text_assets
from infermux_conformance.checkpoint import write_checkpoint
from infermux_reference.backend import ReferenceBackend


@pytest.fixture(scope="session")
def long_checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=131_072)


@pytest.fixture
def toy(long_checkpoint, monkeypatch):
    """Loads an engine over a `ToyDecoder`, which is its `toy`. With `draft`, another is its `draft_toy`."""
    engines = []

    def load(decoder=None, draft=None, **settings):
        wanted, made = [decoder or {}, *([] if draft is None else [draft])], []

        def create_engine(self, request):
            tokenizer = read_text_assets(request.model).tokenizer
            made.append(toy := ToyDecoder(tokenizer.vocab_size, tokenizer.encode("bcdfgjk"), **wanted.pop()))
            return DecoderEngine(request, lambda: toy)

        monkeypatch.setattr(ReferenceBackend, "create_engine", create_engine)
        if draft is not None:
            settings |= {"draft_model": long_checkpoint, "num_draft_tokens": 4}
        engines.append(engine := infermux.load(long_checkpoint, backend="reference", **settings))
        engine.toy, engine.draft_toy = made[-1], made[0]
        return engine

    yield load
    for engine in engines:
        engine.close()
