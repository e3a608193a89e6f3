"""A decoder whose sliding-window layers keep only their latest tokens."""

import pytest
from test_recurrent_state import MOST_REPLAYED, REWRITING, chat, long_chat, words
from toy_decoder import TOKEN_BYTES

from infermux import Message

RINGS = {"ring_bytes": 600 * TOKEN_BYTES}


def computed_by_reply(toy, session, **request):
    """The reply must be that of a decoder without rings."""
    plain, before = toy().create_session(), session.engine.toy.computed
    plain.add_tokens(session.token_ids)
    assert session.predict(**request).token_ids == plain.predict(**request).token_ids
    return session.engine.toy.computed - before


def test_memory_stays_near_the_window(toy):
    engine = toy(RINGS | {"cache_bytes_per_token": 0})
    session = chat(engine, long_chat())
    for turn in range(10):
        session.predict(max_new_tokens=100)
        session.add_message("user", words(400, turn))
    assert engine.info.max_num_tokens == 131_072
    assert engine.toy.peak_bytes <= 4 * RINGS["ring_bytes"]


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_system_prompt_is_shared_long_after_the_rings_have_lost_it(toy, is_closed):
    engine = toy(RINGS)
    first = chat(engine, long_chat())
    for turn in range(6):
        first.predict(max_new_tokens=100)
        first.add_message("user", words(800, turn))
    if is_closed:
        first.close()
    second = chat(engine, [long_chat()[0], Message(role="user", content="Hello")])
    assert computed_by_reply(toy, second, max_new_tokens=3) <= MOST_REPLAYED


def test_a_template_that_drops_a_long_reply(toy):
    session = chat(toy(RINGS), long_chat(), chat_template=REWRITING["drops the reply"])
    for _ in range(5):
        session.predict(max_new_tokens=300)
        session.add_message("user", "b")
        assert computed_by_reply(toy, session, max_new_tokens=1) <= MOST_REPLAYED


@pytest.mark.parametrize("dropped", [1, 60, 70, 1500])
def test_rewinds_within_the_rings_and_past_them(toy, dropped):
    session = toy(RINGS).create_session()
    session.add_query_chunk(words(2000, 0))
    session.prefill()
    session.rewind(2000 - dropped)
    assert computed_by_reply(toy, session, max_new_tokens=1) == (1 if dropped < 64 else 2000 - dropped)


def test_wrong_drafts_replay_nothing(toy):
    session = chat(toy(RINGS, draft={"errs_every": 5}), long_chat())
    session.prefill()
    before = session.engine.toy.computed
    metrics = session.predict(max_new_tokens=200).metrics
    wasted = metrics.num_drafted_tokens - metrics.num_accepted_tokens
    assert wasted > 0
    assert session.engine.toy.computed - before == 199 + wasted
