"""A decoder whose state cannot be truncated: the same replies, and short replays."""

import random

import pytest
from toy_decoder import TOKEN_BYTES

from infermux import Feature, Message
from infermux_conformance.checkpoint import TEMPLATE

HYBRID = {"state_bytes": 1500 * TOKEN_BYTES}
MOST_REPLAYED = 64
REWRITING = {
    "drops the reply": TEMPLATE.replace("m.content", "'.' if m.role == 'assistant' else m.content"),
    "trims its end": TEMPLATE.replace("m.content", "m.content[:-3] if m.role == 'assistant' else m.content"),
    "drops the opening of thoughts": TEMPLATE.replace("assistant\n{% endif", "assistant\nso:\n{% endif"),
}


def words(count, seed):
    return "".join(random.Random(seed).choices("mnopqrsuvxyz", k=count))


def long_chat(exchanges=12, first_seed=0):
    """About 2,048 tokens."""
    messages = [Message(role="system", content=words(700, "system"))]
    for seed in range(first_seed, first_seed + exchanges):
        messages.append(Message(role="user", content=words(10 + seed * 7 % 50, seed)))
        messages.append(Message(role="assistant", content=words(20 + seed * 13 % 90, -seed - 1)))
    return [*messages, Message(role="user", content=words(100, first_seed + 99))]


def chat(engine, messages, **options):
    session = engine.create_session(**options)
    session.add_messages(messages)
    return session


@pytest.fixture
def replayed(toy):
    """How many tokens the next reply computes that `earlier` holds. It must be a cold engine's reply."""
    cold = toy(HYBRID, prefix_cache_bytes=0)

    def count(session, earlier):
        ids, before = session.token_ids, session.engine.toy.computed
        response = session.predict(max_new_tokens=5)
        fresh = cold.create_session()
        fresh.add_tokens(ids)
        assert response.token_ids == fresh.predict(max_new_tokens=5).token_ids
        shared = next(
            (at for at, pair in enumerate(zip(ids, earlier, strict=False)) if len({*pair}) > 1), None
        )
        new = len(ids) - (min(len(ids), len(earlier)) if shared is None else shared)
        return session.engine.toy.computed - before - new - 4

    return count


def test_a_clone_replays_nothing(toy, replayed):
    parent = chat(toy(HYBRID), long_chat())
    assert len(parent.token_ids) > 2048
    assert replayed(parent.clone(), parent.token_ids) == 0
    parent.predict(max_new_tokens=200)
    assert replayed(parent.clone(), parent.token_ids) == 0


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("shared_messages", range(1, 26, 2))
def test_a_prefix_hit_on_the_system_prompt_or_on_earlier_turns(toy, replayed, shared_messages, is_closed):
    engine = toy(HYBRID)
    first = chat(engine, long_chat())
    first.predict(max_new_tokens=100)
    earlier = first.token_ids
    if is_closed:
        first.close()
    second = chat(engine, [*long_chat()[:shared_messages], Message(role="user", content="Hello")])
    assert replayed(second, earlier) <= MOST_REPLAYED


@pytest.mark.parametrize("template", REWRITING.values(), ids=REWRITING)
@pytest.mark.parametrize("reply_length", [20, 150, 333])
def test_a_template_that_rewrites_the_last_reply(toy, replayed, template, reply_length):
    session = chat(toy(HYBRID), long_chat(), chat_template=template)
    for seed in range(3):
        session.predict(max_new_tokens=reply_length)
        earlier = session.token_ids
        session.add_message("user", words(5 + 30 * seed, seed))
        assert session.token_ids[: len(earlier)] != earlier
        assert replayed(session, earlier) <= MOST_REPLAYED
        session.add_message("user", "b")


def test_rewinds_to_each_question(toy, replayed):
    session = chat(toy(HYBRID), long_chat())
    session.predict(max_new_tokens=100)
    for count in range(26, 0, -2):
        earlier = session.token_ids
        session.rewind(messages=count)
        assert replayed(session, earlier) <= MOST_REPLAYED


def test_a_stream_that_is_left_after_steps_ran_ahead(toy, replayed):
    session = chat(toy(HYBRID), long_chat())
    for count in (1, 30, 31, 32, 100):
        stream = session.stream()
        for _ in range(count):
            next(stream)
        stream.close()
        session.engine.create_session().close()  # Waits for the step that is running.
        assert replayed(session, session.token_ids) <= MOST_REPLAYED


def test_raw_prompts_leave_a_snapshot_where_two_have_parted(toy, replayed):
    engine, replays, earlier = toy(HYBRID), [], []
    for seed in range(3):
        with engine.create_session() as session:
            session.add_query_chunk(words(2000, "shared") + str(seed) + words(100, seed))
            replays.append(replayed(session, earlier))
            earlier = session.token_ids
    assert replays == [0, 2000 - 1536, 0]


def test_raw_text_that_changes_the_last_tokens(toy, replayed):
    session = toy(HYBRID).create_session()
    session.add_query_chunk(words(2000, 0) + " isl")
    session.prefill()
    earlier = session.token_ids
    session.add_query_chunk("and")
    assert 0 < replayed(session, earlier) <= MOST_REPLAYED


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 3}])
def test_drafts_of_which_four_in_five_are_right(toy, sampling):
    engine, asked = toy(HYBRID, draft=HYBRID | {"errs_every": 5}), {"max_new_tokens": 300, **sampling}
    session = chat(engine, long_chat())
    session.prefill()
    before = engine.toy.computed
    response = session.predict(**asked)
    assert response.token_ids == chat(toy(HYBRID), long_chat()).predict(**asked).token_ids
    assert 0 < response.metrics.num_accepted_tokens < response.metrics.num_drafted_tokens
    assert engine.toy.computed - before < 3 * 300


@pytest.mark.parametrize("snapshots", [1, 2, 5, 40])
def test_state_and_snapshots_stay_within_the_budget(toy, replayed, snapshots):
    budget = 2600 * TOKEN_BYTES + (1 + snapshots) * HYBRID["state_bytes"]
    engine = toy(HYBRID, kv_cache_bytes=budget, num_draft_tokens=4)
    sessions = [chat(engine, long_chat(first_seed=seed)) for seed in range(3)]
    for session in [*sessions, sessions[0].clone()] * 2:
        session.predict(max_new_tokens=70)
        session.add_message("user", "b")
        replayed(session, [])
    assert engine.toy.peak_bytes <= budget


@pytest.mark.parametrize(
    "limits",
    [{"features": ()}, {"features": {Feature.FORK}}, {"cache_bytes_per_token": 0}, {"max_step_tokens": 7}],
)
def test_decoders_with_other_limits_give_the_same_replies(toy, replayed, limits):
    session = chat(toy(HYBRID | limits), long_chat(2))
    session.predict(max_new_tokens=40, num_responses=2)
    clone = session.clone()
    clone.rewind(messages=4)
    for each in (session, clone):
        assert replayed(each, each.token_ids) <= (MOST_REPLAYED if "features" not in limits else 2048)
