"""Under memory pressure newer work waits, nothing thrashes, and no reply changes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from toy_decoder import TOKEN_BYTES

import infermux

PROMPT, REPLY, SEQUENCES = 200, 100, 8
ASKED = {"max_new_tokens": REPLY, "ignore_eos": True}


def started(engine, seed):
    session = engine.create_session(temperature=1, seed=seed)
    session.add_tokens([(seed * 7 + at * (seed + 1)) % 200 for at in range(PROMPT)])
    return session


def candidates(engine):
    response = started(engine, 0).predict(num_responses=SEQUENCES, **ASKED)
    return [candidate.token_ids for candidate in response.candidates]


def streamed_candidates(engine):
    *_, last = started(engine, 0).stream(num_responses=SEQUENCES, **ASKED)
    return [candidate.token_ids for candidate in last.response.candidates]


def threads(engine):
    def reply(seed):
        return [token for chunk in started(engine, seed).stream(**ASKED) for token in chunk.token_ids]

    with ThreadPoolExecutor(SEQUENCES) as pool:
        return list(pool.map(reply, range(SEQUENCES)))


def streams_read_in_turns(engine):
    streams = [started(engine, seed).stream(**ASKED) for seed in range(SEQUENCES)]
    rounds = list(itertools.zip_longest(*streams))
    return [chunk.response.token_ids for chunk in rounds[-1]]


@pytest.mark.parametrize("work", [candidates, streamed_candidates, threads, streams_read_in_turns])
@pytest.mark.parametrize("room", [320, 700, 1500, 2000])
@pytest.mark.parametrize("bound", ["kv_cache_bytes", "pool", "state"])
def test_a_tight_cache_at_most_doubles_the_work(toy, work, room, bound):
    decoder = {"state_bytes": 5 * TOKEN_BYTES} if bound == "state" else {}
    expected = work(toy(decoder))
    engine = toy({"pool": room}) if bound == "pool" else toy(decoder, kv_cache_bytes=room * TOKEN_BYTES)
    assert work(engine) == expected
    assert engine.toy.computed <= 2 * SEQUENCES * (PROMPT + REPLY)
    assert engine.toy.peak_bytes <= room * TOKEN_BYTES


def test_a_lone_reply_evicts_idle_caches_as_it_grows(toy):
    engine = toy(kv_cache_bytes=450 * TOKEN_BYTES)
    idle = started(engine, 1)
    idle.prefill()
    started(engine, 2).predict(**ASKED)
    assert engine.toy.peak_bytes == 450 * TOKEN_BYTES
    assert engine.toy.computed == 2 * PROMPT + REPLY - 1


def test_a_stream_that_nobody_reads_gives_way(toy):
    roomy, engine = toy(), toy(kv_cache_bytes=500 * TOKEN_BYTES)
    asked = ASKED | {"max_new_tokens": 300}
    left = started(engine, 1).stream(**asked)
    next(left)
    assert started(engine, 2).predict(**asked).token_ids == started(roomy, 2).predict(**asked).token_ids
    assert list(left)[-1].response.token_ids == started(roomy, 1).predict(**asked).token_ids


def test_fixed_bytes_count_against_the_budget(toy):
    decoder = {"fixed_cache_bytes": 400 * TOKEN_BYTES}
    engine = toy(decoder, kv_cache_bytes=1500 * TOKEN_BYTES)
    assert engine.info.max_num_tokens == 1100
    assert candidates(engine) == candidates(toy())
    assert engine.toy.peak_bytes <= 1500 * TOKEN_BYTES
    with pytest.raises(infermux.ConfigError, match="40000 a sequence"):
        toy(decoder, kv_cache_bytes=400 * TOKEN_BYTES)


@pytest.mark.parametrize("stalled_step", [1, 3], ids=["reading the prompt", "guessing"])
def test_others_go_on_while_a_draft_model_works(toy, stalled_step):
    engine, stalled, resume = toy(draft={}), threading.Event(), threading.Event()

    def stall():
        if engine.draft_toy.steps == stalled_step - 1:
            stalled.set()
            assert resume.wait(60)

    engine.draft_toy.before_step = stall
    drafting = started(engine, 1).predict_async(lambda _: None, **ASKED)
    assert stalled.wait(60)
    others = started(engine, 2).predict_async(
        lambda _: None, num_responses=2, **ASKED
    )  # Several never draft.
    try:
        assert len(others.result(30).token_ids) == REPLY
    finally:
        resume.set()
    assert drafting.result(60).token_ids == started(toy(), 1).predict(**ASKED).token_ids
