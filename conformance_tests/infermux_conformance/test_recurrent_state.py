"""Session: recurrent state"""

import pytest

from infermux import Feature, Message
from infermux_conformance.checkpoint import TEMPLATE
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.hybrid import write_hybrid
from infermux_conformance.probes import bytes_for, decoder_of, spying

_MOST_REPLAYED = 64
_DROPS_REPLIES = TEMPLATE.replace("m.content", "'.' if m.role == 'assistant' else m.content")


@pytest.fixture
def load(subject):
    loader = subject.loader
    return lambda **settings: loader.engine(loader.prepared(write_hybrid, exact=subject.exact)[1], **settings)


def _chat(engine, subject, *lengths, **options):
    """A system message, and then turns, of about these many tokens."""
    session = engine.create_session(**options)
    for index, length in enumerate(lengths):
        text = engine.tokenizer.decode(subject.tokens(length, seed=length))
        role = ("assistant", "user")[index % 2] if index else "system"
        session.add_messages([Message(role=role, content=text)])
    return session


@clause("U1", DECODER, Feature.FORK, Feature.REWIND)
def test_short_replays(subject, load):
    """With 2,048 tokens of history, a clone, a hit on a shared system prompt or on earlier turns, and a turn
    whose template rewrites the last reply each compute at most 64 tokens again."""

    def replayed(session):
        ids = session.token_ids
        shared = next((at for at, (a, b) in enumerate(zip(ids, seen, strict=False)) if a != b), len(seen))
        with spying(engine) as spy:
            session.predict(max_new_tokens=1)
        return spy.computed - (len(ids) - shared)

    with load() as engine:
        if engine.info.max_num_tokens < 2400 or decoder_of(engine).info.prefill_from_zero:
            not_applicable("the decoder holds too few tokens, or prefills only from position zero")
        first = _chat(engine, subject, 1100, 500, 7, 450, chat_template=_DROPS_REPLIES)
        first.predict(max_new_tokens=70, ignore_eos=True)
        seen = first.token_ids
        assert replayed(first.clone()) <= _MOST_REPLAYED, "in a clone"
        for lengths in ((1100, 9), (1100, 500, 7, 9)):
            second = _chat(engine, subject, *lengths, chat_template=_DROPS_REPLIES)
            assert replayed(second) <= _MOST_REPLAYED, f"after {len(lengths) - 1} shared messages"
        first.add_message("user", "b")
        assert replayed(first) <= _MOST_REPLAYED, "after the reply was rewritten"


@clause("U2", DECODER, Feature.MULTI_ROW_LOGITS)
def test_speculation(subject, load, tmp_path):
    """In float32, drafts change no token of a model with recurrent state, whether they are right or wrong."""
    if not subject.exact or decoder_of(subject.engine).info.prefill_from_zero:
        not_applicable("the decoder has no float32, or takes one token a step")
    request = {"max_new_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 5}
    with load() as engine:
        expected = _chat(engine, subject, 20, 30).predict(**request).token_ids
    for seed in (0, 1):  # The same model, and an unlike one.
        draft = write_hybrid(tmp_path / str(seed), exact=True, seed=seed)
        with load(num_draft_tokens=4, draft_model=draft, draft_backend="reference") as engine:
            response = _chat(engine, subject, 20, 30).predict(**request)
        assert response.metrics.num_drafted_tokens > 0
        assert response.token_ids == expected


@clause("U3", DECODER)
def test_state_is_counted(subject, load):
    """Recurrent state and its snapshots count in `kv_cache_bytes`. Where that holds one sequence, sessions
    take turns, and no reply changes."""

    def replies(engine):
        sessions = [_chat(engine, subject, 20, length) for length in (30, 31)]
        return [session.predict(max_new_tokens=6).token_ids for session in sessions * 2]

    with load() as engine:
        expected, info = replies(engine), decoder_of(engine).info
    with load(kv_cache_bytes=bytes_for(info, tokens=128, caches=1)) as engine:
        assert engine.info.max_num_tokens <= 128
        assert replies(engine) == expected or not subject.exact
