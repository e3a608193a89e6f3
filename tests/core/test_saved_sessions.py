import json
import os
from datetime import date

import attrs
import pytest

import infermux
from infermux.engine.history.saved.format import read_session, write_session
from infermux_conformance.tool_formats import FORMATS, WEATHER


@pytest.fixture(scope="module")
def engine(checkpoint):
    with infermux.load(checkpoint, backend="reference") as engine:
        yield engine


def sample_session(engine):
    """What `session-v1.json` was saved from."""
    session = engine.create_session(
        chat_template=FORMATS["hermes"][0],
        tools=[WEATHER],
        temperature=0.9,
        seed=7,
        logit_bias={0: -float("inf")},
    )
    session.add_message("user", "Hello 很🙂")
    (call,) = session.predict(tool_choice="weather").tool_calls
    session.add_message("tool", "Rain", tool_call_id=call.id)
    session.predict(max_new_tokens=5)
    return session


def test_version_1_opens_whole(engine, pytestconfig):
    restored = engine.restore_session(pytestconfig.rootpath / "tests/data/session-v1.json")
    expected = sample_session(engine)
    messages = repr(expected.messages).replace(expected.messages[2].tool_call_id, "269d46b49")
    assert (repr(restored.messages), restored.token_ids) == (messages, expected.token_ids)
    assert restored.predict(max_new_tokens=12).token_ids == expected.predict(max_new_tokens=12).token_ids


def test_a_reformatted_file_opens(engine, tmp_path):
    session, path = sample_session(engine), tmp_path / "chat.json"
    session.save(path)
    assert "很🙂" in path.read_text(encoding="utf-8")
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert engine.restore_session(path).token_ids == session.token_ids


def test_raw_text_still_joins(engine, tmp_path):
    session = engine.create_session()
    session.add_query_chunk("Hel")
    session.save(tmp_path / "raw")
    restored = engine.restore_session(tmp_path / "raw")
    restored.add_query_chunk("lo")
    assert restored.token_ids == engine.tokenizer.encode("Hello")


def test_an_open_reply_that_is_not_there(engine, tmp_path):
    engine.create_session().save(path := tmp_path / "chat")
    saved = read_session(path)
    history = attrs.evolve(saved.history, token_ids=[70], is_open=True)
    write_session(path, attrs.evolve(saved, history=history))
    with pytest.raises(infermux.SessionFileError, match="no reply"):
        engine.restore_session(path)


def test_another_tokenizer(engine, sentencepiece_checkpoint, tmp_path):
    sample_session(engine).save(tmp_path / "chat")
    with (
        infermux.load(sentencepiece_checkpoint, backend="reference") as other,
        pytest.raises(infermux.SessionFileError, match="another tokenizer"),
    ):
        other.restore_session(tmp_path / "chat")


def test_a_failed_save_keeps_the_old_file(engine, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "chat"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(infermux.SessionFileError, match="No space"):
        sample_session(engine).save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_value_that_would_not_come_back_is_refused(engine, tmp_path):
    with pytest.raises(infermux.SessionFileError, match="date is not JSON"):
        engine.create_session(template_kwargs={"today": date(2026, 1, 2)}).save(tmp_path / "chat")


def test_missing_and_huge_files(engine, tmp_path):
    with pytest.raises(infermux.SessionFileError, match="Cannot read"):
        engine.restore_session(tmp_path / "missing")
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 1 << 30)
    with pytest.raises(infermux.SessionFileError, match="over the"):
        engine.restore_session(tmp_path / "huge")
