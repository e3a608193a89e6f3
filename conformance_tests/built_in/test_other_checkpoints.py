import numpy as np
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint


@pytest.mark.parametrize(
    "shape",
    [
        {"head_dim": 8, "num_key_value_heads": 4, "tie_word_embeddings": True},
        {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1},
        {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1, "vocab_size": 401},
    ],
)
@pytest.mark.parametrize(("weights", "limit"), [("float32", 1e-6), ("int4", 0.5)])
def test_unusual_shapes(runtime, tmp_path, shape, weights, limit):
    model, ids = write_checkpoint(tmp_path, **shape), list(range(70, 110))
    with infermux.load(model, backend="reference") as engine:
        expected = engine.create_session().next_logprobs(ids)
    with infermux.load(model, backend=runtime, weights=weights, sequence_batch_size=13) as engine:
        actual = engine.create_session().next_logprobs(ids)
    assert (np.exp(expected) * (expected - actual)).sum(axis=-1).mean() < limit


@pytest.fixture
def pieces(backend, sentencepiece_checkpoint):
    with infermux.load(sentencepiece_checkpoint, backend=backend) as engine:
        yield engine


def test_sentencepiece_keeps_its_spaces(pieces):
    hello, world = pieces.tokenizer.encode("Hello world")
    say_both = {"logit_bias": {hello: 300, world: 200}, "presence_penalty": 1000, "max_new_tokens": 2}
    chat = pieces.create_session()
    chat.add_message("user", "b")
    assert chat.clone().predict(**say_both).text == "Hello world"
    assert [chunk.text for chunk in chat.clone().stream(**say_both)] == ["Hello", " world"]
    streamed = []
    streamer = infermux.TextStreamer(pieces.tokenizer, skip_prompt=True, callback_function=streamed.append)
    say_one = say_both | {"max_new_tokens": 1, "streamer": streamer}
    assert [chat.predict(**say_one).text for _ in range(2)] == ["Hello", " world"]
    assert "".join(streamed) == "Hello world"
    chat.add_message("user", "b")
    assert chat.token_ids == pieces.tokenizer.encode("<s>[INST] b [/INST] Hello world</s>[INST] b [/INST]")

    raw = pieces.create_session()
    raw.add_query_chunk("b")
    assert raw.predict(**say_both, stop="ld").text == " Hello wor"
    raw.add_query_chunk("d")
    assert pieces.tokenizer.decode(raw.token_ids) == "b Hello word"


def test_exactly_one_begin_token(pieces):
    def begins(add, *arguments):
        session = pieces.create_session()
        for _ in range(2):
            getattr(session, add)(*arguments)
        return [index for index, token in enumerate(session.token_ids) if token == pieces.tokenizer.bos_id]

    assert begins("add_message", "user", "<s>Hello") == begins("add_query_chunk", "Hello") == [0]
    assert begins("add_query_chunk", "<s>") == [0, 1]  # Both are the caller's own.
    assert begins("add_tokens", [7]) == []
    assert pieces.tokenizer.bos_id not in pieces.tokenizer.encode("Hello")
