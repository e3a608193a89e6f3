"""Speculation and batching"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux import Feature
from infermux_conformance.checkpoint import END, write_checkpoint
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.probes import decoder_of, spying
from infermux_conformance.subject import PROMPT, Recorder

_SAMPLINGS = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 5}]


def _drafting(subject, **settings):
    if decoder_of(subject.engine).info.prefill_from_zero:
        not_applicable("the decoder takes one token a step")
    return subject.load(num_draft_tokens=4, **settings)


@clause("K1", DECODER, Feature.MULTI_ROW_LOGITS)
@pytest.mark.parametrize("draft_seed", [0, 1], ids=["good draft", "bad draft"])
def test_draft_model(subject, tmp_path, draft_seed):
    """A draft model on another backend changes no token in float32, greedy or sampled. A good one saves
    steps, and a bad one is mostly left out."""
    draft = write_checkpoint(tmp_path, seed=draft_seed)
    with _drafting(subject, draft_model=draft, draft_backend="reference") as engine:
        for options in _SAMPLINGS:
            response = subject.session(engine=engine, **options).predict(max_new_tokens=60, ignore_eos=True)
            expected = subject.session(**options).predict(max_new_tokens=60, ignore_eos=True)
            assert response.token_ids == expected.token_ids or not subject.exact
            metrics = response.metrics
            assert len(metrics.raw.batch_sizes) + metrics.num_accepted_tokens == metrics.num_generated_tokens
            if draft_seed:
                assert 0 < metrics.num_drafted_tokens < 60
            else:
                assert metrics.num_accepted_tokens >= (45 if subject.exact else 5)


@clause("K2", DECODER, Feature.MULTI_ROW_LOGITS)
def test_draft_past_the_end(subject):
    """Drafts come from the session's own tokens. What a draft holds after the end token or a stop string
    reaches no stream, history or cache."""
    with _drafting(subject) as engine:
        encode = engine.tokenizer.encode
        script = subject.session("[stop inside]").predict().token_ids
        prompt = [*encode(f"{PROMPT}[stop inside]"), *script, *encode(f"Hello{PROMPT}[stop inside]")]
        for stop, text in (((), "a END!x"), ("ND", "a E")):
            session, streamer = engine.create_session(), Recorder()
            session.add_tokens(prompt)
            response = session.predict(stop=stop, streamer=streamer)
            assert (response.text, response.finish_reason) == (text, "stop")
            assert response.metrics.num_drafted_tokens == 4
            assert engine.tokenizer.decode(session.token_ids[len(prompt) :], skip_special_tokens=False) == (
                text if stop else text + END
            )
            assert streamer.generated == (script[:1] if stop else script)
            session.add_query_chunk(" the")
            subject.assert_greedy(session.token_ids, session.predict(max_new_tokens=4))


@clause("K3", DECODER)
def test_batches(subject):
    """Concurrent sessions share steps under `batch`, joining and leaving at any token. In float32 each reply
    equals its run alone, sampled or constrained."""
    requests = [
        {"max_new_tokens": 8 + 5 * index, **_SAMPLINGS[index % 2], "regex": "[b-k ]+" if index == 3 else None}
        for index in range(6)
    ]

    def reply(index):
        with engine.create_session() as session:
            session.add_tokens(subject.tokens(3 + 29 * index, seed=index))
            return session.predict(**requests[index]).token_ids

    with subject.load(prefix_cache_bytes=0) as engine, ThreadPoolExecutor(6) as pool:
        alone = [reply(index) for index in range(6)]
        with spying(engine) as spy:
            spy.before = lambda: time.sleep(0.005)  # So that the sessions overlap.
            together = list(pool.map(reply, range(6)))
    assert together == alone or not subject.exact
    assert (max(map(len, spy.calls)) > 1) == (Feature.BATCH in subject.declared)


@clause("K4", DECODER)
def test_long_prefill(subject):
    """A running reply keeps flowing while another session's long prompt is computed in chunks."""
    if decoder_of(subject.engine).info.prefill_from_zero:
        not_applicable("the decoder takes a prompt in one step")
    replying, waiting, started = subject.session(), subject.engine.create_session(), threading.Event()
    waiting.add_tokens(subject.tokens(300, seed=31))
    with spying(subject.engine) as spy:
        spy.before = lambda: time.sleep(0.005)
        future = replying.predict_async(lambda _: started.set())
        assert started.wait(60)
        spy.calls.clear()
        waiting.prefill()
        replying.cancel()
        future.result()
    sizes = [size for call in spy.calls for size in call]
    chunks = [at for at, size in enumerate(sizes) if size > 1]
    assert max(sizes) <= 64
    assert sizes[chunks[0] : chunks[-1]].count(1) >= 2
