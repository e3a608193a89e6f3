"""An engine over a decoder that computes nothing, and prefers to say what it is told to."""

import json
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

import infermux
from infermux.plugin import Cache, Decoder, DecoderEngine, DecoderInfo
from infermux_conformance.checkpoint import write_checkpoint
from infermux_reference.backend import ReferenceBackend


class _NoCache(Cache):
    def close(self):
        pass


class _Puppet(Decoder):
    def __init__(self, vocab_size, end):
        self.info = DecoderInfo(vocab_size=vocab_size, weights="float32", cache_bytes_per_token=1)
        self.script, self._end = iter(()), end

    def new_cache(self, spec):
        return _NoCache()

    def forward(self, steps):
        results = [np.zeros((step.logit_rows, self.info.vocab_size), np.float32) for step in steps]
        for row in (row for logits in results for row in logits):
            row[next(self.script, self._end)] = 10
        return results

    def close(self):
        pass


def load_puppet(folder, *, controls=(), ends=(), generation=None, **tokenizer_config):
    """`controls` and `ends` become control tokens, and `ends` end a reply."""
    write_checkpoint(folder, max_position_embeddings=131_072)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*controls, *ends])
    tokenizer.save(str(folder / "tokenizer.json"))
    end_ids = [tokenizer.token_to_id(end) for end in (*ends, "<|im_end|>")]
    changes = {"generation": {"eos_token_id": end_ids} | (generation or {}), "tokenizer": tokenizer_config}
    for name, more in changes.items():
        file = folder / f"{name}_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | more))
    puppet = _Puppet(tokenizer.get_vocab_size(), end_ids[0])
    with mock.patch.object(ReferenceBackend, "create_engine", lambda _, r: DecoderEngine(r, lambda: puppet)):
        engine = infermux.load(folder, backend="reference", prefix_cache_bytes=0)
    engine.puppet = puppet
    return engine


def chat(engine, question="Hello", **options):
    session = engine.create_session(**options)
    session.add_message("user", question)
    return session


def prompt_of(session):
    return session.engine.tokenizer.decode(session.token_ids, skip_special_tokens=False)


def dictate(engine, text):
    engine.puppet.script = iter(engine.tokenizer.encode(text))


def say(session, text, **request):
    dictate(session.engine, text)
    return session.predict(**{"max_new_tokens": len(text.encode()) + 200} | request)


def say_streamed(session, text, **request):
    """The response, after checking that its chunks add up to it."""
    dictate(session.engine, text)
    chunks = list(session.stream(**{"max_new_tokens": len(text.encode()) + 200} | request))
    response = chunks[-1].response
    assert "".join(chunk.text for chunk in chunks) == response.text
    assert "".join(chunk.reasoning for chunk in chunks) == response.reasoning
    deltas = [delta for chunk in chunks for delta in chunk.call_deltas]
    for call in response.tool_calls:
        assert json.loads("".join(d.arguments for d in deltas if d.id == call.id)) == call.arguments
    return response


def calls_of(response):
    return [(call.name, call.arguments) for call in response.tool_calls]
