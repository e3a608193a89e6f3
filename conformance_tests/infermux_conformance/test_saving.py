"""Saving"""

import json
from datetime import datetime

import pytest

import infermux
from infermux import Feature
from infermux_conformance.checkpoint import TEMPLATE
from infermux_conformance.clauses import DECODER, clause


@clause("F1")
def test_restart(subject, tmp_path):
    """Saved in the middle of a reply and restored in a new process, a sampled session goes on as it would
    have."""
    sessions = [subject.chat("Hello", temperature=1), subject.session(temperature=1)]
    paths = [str(tmp_path / name) for name in ("chat", "raw")]
    for session, path in zip(sessions, paths, strict=True):
        session.predict(max_new_tokens=5)
        session.save(path)
    printed = subject.run_python(f"""
        sessions = map(engine.restore_session, {paths!r})
        print(json.dumps([(s.predict(max_new_tokens=8).text, s.token_ids) for s in sessions]))
    """)
    if not subject.exact:  # A replay rounds differently from a cache that grew token by token.
        sessions = map(subject.engine.restore_session, paths)
    assert json.loads(printed) == [[s.predict(max_new_tokens=8).text, s.token_ids] for s in sessions]


@clause("F2", Feature.LOGITS)
def test_other_backend(subject, tmp_path):
    """A session moves to and from the `reference` backend, and in float32 goes on with the same tokens."""
    for source, target in ((subject.engine, subject.oracle), (subject.oracle, subject.engine)):
        session = subject.chat("Hello", engine=source, temperature=0.9, top_p=0.95, seed=3)
        session.predict(max_new_tokens=6)
        session.add_message("user", "the ferry")
        session.save(tmp_path / "chat")
        restored = target.restore_session(tmp_path / "chat")
        assert (restored.token_ids, restored.messages) == (session.token_ids, session.messages)
        replies = [s.predict(max_new_tokens=12) for s in (restored, session)]
        assert replies[0].seed == 3
        assert replies[0].token_ids == replies[1].token_ids or not subject.exact


@clause("F3", DECODER)
def test_date(subject, tmp_path):
    """A restored session keeps the date that its template prints."""
    session = subject.chat("Hello", chat_template="{{ strftime_now('%F %T.%f') }}" + TEMPLATE)
    assert subject.engine.tokenizer.decode(session.token_ids).startswith(str(datetime.now().year)[:3])
    session.save(tmp_path / "chat")
    restored = subject.engine.restore_session(tmp_path / "chat")
    for each in (session, restored):
        each.add_message("assistant", "north")
    assert restored.token_ids == session.token_ids


@clause("F4")
def test_bad_files(subject, tmp_path):
    """A damaged file, or one of a newer version, gets an error that says so."""
    path = tmp_path / "chat"
    subject.chat("Hello").save(path)
    whole = path.read_bytes()
    faults = [
        (b"", "damaged"),
        (whole[:-9], "damaged"),
        (whole.replace(b"Hello", b"Hallo"), "checksum"),
        (whole.replace(b'"version": 1', b'"version": 99'), "version 99"),
        (b"[]", "not a saved session"),
    ]
    for content, cause in faults:
        path.write_bytes(content)
        with pytest.raises(infermux.SessionFileError, match=cause):
            subject.engine.restore_session(path)
