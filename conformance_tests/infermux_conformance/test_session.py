"""Session: history"""

import numpy as np
import pytest

import infermux
from infermux import Feature, Message
from infermux_conformance.checkpoint import END, TEMPLATE
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.probes import decoder_of, replays_from_snapshots, spying
from infermux_conformance.subject import OTHER_PROMPT, PROMPT

_MOST_REPLAYED = 64
# As reasoning models' templates do, it drops the replies before the last question.
_REWRITING = TEMPLATE.replace(
    "{{ m.content }}", "{{ '.' if m.role == 'assistant' and loop.revindex > 2 else m.content }}"
)
_NEEDS_A_USER = (
    "{% if 'user' not in messages|map(attribute='role') %}{{ raise_exception('no user') }}{% endif %}"
)


@clause("S1")
def test_the_models_reply(subject):
    """A greedy reply is the model's own: in float32 the `reference` backend's, raw or in a chat."""
    assert subject.session("[near stop]").predict().text == "a EN"
    for make in (subject.session, subject.chat) if subject.exact else ():
        expected = make(PROMPT, engine=subject.oracle).predict(max_new_tokens=16)
        response = make(PROMPT).predict(max_new_tokens=16)
        assert (response.text, response.finish_reason) == (expected.text, "length")
        assert response.token_ids == (expected.token_ids if Feature.TOKEN_IDS in subject.declared else None)


@clause("S2")
def test_chunks(subject):
    """Chunks behave exactly as their concatenation, prefilled or not, and `size_in_tokens` changes
    nothing."""
    session = subject.session("Hel")
    session.prefill()
    session.add_query_chunk("lo wor")
    assert session.size_in_tokens("Hello world") == 2
    session.add_query_chunk("ld")
    assert session.token_ids == subject.session("Hello world").token_ids
    subject.assert_greedy("Hello world", session.predict(max_new_tokens=6))


@clause("S3")
def test_bad_input(subject, engine):
    """An empty prompt, or raw text mixed with a chat, gets a typed error and changes nothing."""
    with pytest.raises(infermux.InputError, match="empty"):
        engine.create_session().predict()
    raw, chat = subject.session(), subject.chat(PROMPT)
    for call in (
        lambda: raw.add_message("user", "b"),
        lambda: chat.add_query_chunk("b"),
        lambda: raw.add_query_chunk(7),
    ):
        with pytest.raises(infermux.InputError):
            call()
    subject.assert_greedy(PROMPT, raw.predict(max_new_tokens=3))
    subject.assert_greedy([Message(role="user", content=PROMPT)], chat.predict(max_new_tokens=3))


@clause("S4", Feature.TOKEN_IDS)
def test_token_ids(subject):
    """Given and generated ids stay as they are, and an id outside the vocabulary never reaches the
    runtime."""
    session = subject.session()
    for token in (-1, 10**6, 2**70):
        with pytest.raises(infermux.InputError, match=str(token)):
            session.add_tokens([5, token])
    encode = subject.engine.tokenizer.encode
    spelt = [token for letter in " world" for token in encode(letter)]
    session.add_tokens(spelt)
    reply = session.predict(max_new_tokens=8).token_ids
    session.add_query_chunk(" the")
    assert session.token_ids == encode(PROMPT) + spelt + reply + encode(" the")


@clause("S5", Feature.TOKEN_IDS)
def test_going_on_after_length(subject):
    """After `length`, `predict` goes on with the same reply, even from inside a character."""
    session = subject.chat(PROMPT)
    history = session.token_ids
    first = session.predict(max_new_tokens=3)
    second = session.predict(max_new_tokens=4)
    subject.assert_greedy(history + first.token_ids, second)
    assert session.token_ids == history + first.token_ids + second.token_ids
    assert session.messages[1:] == [Message(role="assistant", content=first.text + second.text)]
    session = subject.session("[unicode]")
    assert [session.predict(max_new_tokens=2).text for _ in range(4)] == ["", "很", "", "🙂"]


@clause("S6")
def test_chat(subject):
    """Replies join the conversation, and the next turn sees them."""
    session = subject.chat(PROMPT)
    reply = session.predict(max_new_tokens=5).text
    session.add_message("user", OTHER_PROMPT)
    messages = session.messages
    assert [(m.role, m.content) for m in messages] == [
        ("user", PROMPT),
        ("assistant", reply),
        ("user", OTHER_PROMPT),
    ]
    ids = session.token_ids
    if ids is not None:
        fresh = subject.chat(PROMPT, reply, OTHER_PROMPT).token_ids
        decode = subject.engine.tokenizer.decode
        assert decode(ids, skip_special_tokens=False) == decode(fresh, skip_special_tokens=False)
    subject.assert_greedy(ids or messages, session.predict(max_new_tokens=5))


@clause("S7", Feature.TOKEN_IDS)
def test_control_tokens(subject, engine):
    """Raw text reads control tokens as such. In a message they stay text."""
    (end,) = engine.tokenizer.encode(END)
    assert subject.session(f"b{END}").token_ids[-1] == end
    ids = subject.chat(f"b{END}c").token_ids
    assert ids.count(end) == 1
    assert engine.tokenizer.decode(ids) == f"user\nb{END}c\nassistant\n"


@clause("S8", DECODER)
def test_a_template_that_rewrites(subject, engine):
    """Where the template rewrites earlier turns, the history is a fresh render, and only its changed tail is
    computed again. With recurrent state, that starts at the nearest snapshot."""
    session = subject.chat(PROMPT * 8, chat_template=_REWRITING)
    unchanged = len(session.token_ids)
    session.predict(max_new_tokens=4)
    session.add_message("user", "b")
    session.predict(max_new_tokens=4)
    session.add_message("user", "c")
    ids, fresh = (
        session.token_ids,
        subject.chat(*(m.content for m in session.messages), chat_template=_REWRITING),
    )
    assert engine.tokenizer.decode(ids) == engine.tokenizer.decode(fresh.token_ids)
    assert "assistant\n.\n" in engine.tokenizer.decode(ids)
    with spying(engine) as spy:
        response = session.predict(max_new_tokens=1)
    subject.assert_greedy(ids, response)
    if _reuses(subject, Feature.REWIND):
        assert spy.computed <= len(ids) - unchanged + (
            _MOST_REPLAYED if replays_from_snapshots(engine) else 0
        )


@clause("S9", DECODER)
def test_a_template_that_needs_a_user(subject, engine):
    """A template that refuses a chat without a user turn is not held to that before one is added."""
    session = engine.create_session(chat_template=_NEEDS_A_USER + TEMPLATE)
    session.add_message("system", OTHER_PROMPT)
    clone = session.clone()
    clone.add_message("user", PROMPT)
    subject.assert_greedy(clone.messages, clone.predict(max_new_tokens=4))


@clause("S10")
def test_clones(subject):
    """Every clone equals a new session with that history, whatever its parent does or suffers afterwards."""
    parent = subject.session()
    first = parent.clone()
    first.add_query_chunk(" north")
    subject.assert_greedy(PROMPT + " north", first.predict(max_new_tokens=5))
    reply = parent.predict(max_new_tokens=5)
    subject.assert_greedy(PROMPT, reply)
    history, second = parent.token_ids or PROMPT + reply.text, parent.clone()
    parent.close()
    subject.assert_greedy(history, second.predict(max_new_tokens=5))


@clause("S11", Feature.TOKEN_IDS)
def test_rewind_by_tokens(subject):
    """`rewind(length)` keeps that many tokens. A chat can be cut between messages or inside a reply only."""
    for session in (subject.session(), subject.chat(PROMPT)):
        start = len(session.token_ids)
        session.predict(max_new_tokens=6)
        for length in (start + 3, start):
            kept = session.token_ids[:length]
            session.rewind(length)
            assert session.token_ids == kept
            subject.assert_greedy(kept, session.predict(max_new_tokens=6))
    before = session.token_ids
    for length in (3, -1, len(before) + 1):
        with pytest.raises(infermux.InputError):
            session.rewind(length)
    assert session.token_ids == before


@clause("S12")
def test_rewind_by_messages(subject):
    """`rewind(messages=n)` keeps that many messages, and `rewind(0)` leaves an empty session."""
    session = subject.chat(PROMPT, "b", OTHER_PROMPT)
    session.predict(max_new_tokens=3)
    session.rewind(messages=1)
    assert session.messages == [Message(role="user", content=PROMPT)]
    subject.assert_greedy(session.messages, session.predict(max_new_tokens=4))
    session.rewind(0)
    session.add_query_chunk(PROMPT)
    subject.assert_greedy(PROMPT, session.predict(max_new_tokens=4))


@clause("S13", DECODER, Feature.FORK, Feature.REWIND)
def test_no_recomputing(subject, engine):
    """Adding computes nothing. After `prefill`, a clone or a rewind computes nothing again. With recurrent
    state, a rewind replays from the nearest snapshot."""
    if not _reuses(subject, Feature.FORK):
        not_applicable("it prefills only from position zero")
    with spying(engine) as spy:
        session = engine.create_session()
        session.add_tokens(subject.tokens(length := 100, seed=13))
        assert spy.computed == 0
        session.prefill()
        assert spy.computed == length
        clone = session.clone()
        clone.predict(max_new_tokens=4)
        assert spy.computed == length + 3
        clone.rewind(length - 2)
        clone.predict(max_new_tokens=1)
        replayed = spy.computed - (length + 4)  # Besides the last token, which is needed for its logits.
        assert 0 <= replayed <= (_MOST_REPLAYED if replays_from_snapshots(engine) else 0)


@clause("S14")
def test_drop_oldest(subject):
    """With `on_overflow="drop_oldest"`, a chat keeps its system message and drops whole exchanges."""
    with subject.load(max_num_tokens=128) as engine:
        session = engine.create_session(on_overflow="drop_oldest")
        session.add_message("system", "b")
        for turn in range(6):
            session.add_message("user", f"{turn} {'c' * 24}")
            assert session.predict(max_new_tokens=3).metrics.num_generated_tokens == 3
    roles = [message.role for message in session.messages]
    assert roles == ["system", *["user", "assistant"] * (len(roles) // 2)]
    assert len(roles) < 13
    assert session.messages[-2].content.startswith("5")


@clause("S15", Feature.LOGITS)
def test_next_logprobs(subject, engine):
    """`next_logprobs` gives what follows each id, after any history, and changes nothing."""
    ids = subject.tokens(70)
    subject.assert_reference(ids, engine.create_session().next_logprobs(ids), "with no history")
    session = subject.session()
    history = session.token_ids
    logprobs = session.next_logprobs(ids[:5])
    np.testing.assert_allclose(np.exp(logprobs).sum(axis=-1), 1, atol=1e-4)
    subject.assert_reference(history + ids[:5], logprobs, "after a history")
    assert session.token_ids == history
    subject.assert_greedy(history, session.predict(max_new_tokens=4))


@clause("S16")
def test_the_undeclared_is_refused(subject):
    """What needs a feature that it does not declare, and cannot be replayed, is refused with a typed
    error."""
    session = subject.session()
    calls = {
        Feature.TOKEN_IDS: [lambda: session.add_tokens([5]), lambda: session.rewind(1)],
        Feature.LOGITS: [lambda: session.next_logprobs([5]), lambda: session.predict(logprobs=1)],
    }
    for call in (call for feature in calls.keys() - subject.declared for call in calls[feature]):
        with pytest.raises(infermux.UnsupportedFeatureError):
            call()
    assert (session.token_ids is not None) == (Feature.TOKEN_IDS in subject.declared)
    with pytest.raises(infermux.ConfigError, match="temperature"):
        session.predict(temprature=1)
    subject.assert_greedy(PROMPT, session.predict(max_new_tokens=3))


def _reuses(subject, feature):
    return feature in subject.declared and not decoder_of(subject.engine).info.prefill_from_zero
