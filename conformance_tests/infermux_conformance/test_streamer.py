"""Streamer"""

import pytest

import infermux
from infermux import Feature
from infermux_conformance.clauses import clause
from infermux_conformance.subject import PROMPT, Recorder


@clause("T1", Feature.TOKEN_IDS)
def test_puts(subject):
    """The first `put` carries the tokens added since the last reply, and the others the reply, as flat
    lists."""
    session = subject.session()
    for added in (PROMPT, " north", ""):
        if added != PROMPT:
            session.add_query_chunk(added)
        recorder = Recorder()
        response = session.predict(max_new_tokens=4, streamer=recorder)
        assert recorder.puts[0] == subject.engine.tokenizer.encode(added)
        assert (recorder.generated, recorder.texts, recorder.ends) == (response.token_ids, [], 1)


@clause("T2")
def test_end_always_comes(subject, engine):
    """`end` comes once: after an error, a cancel or the streamer's own exception too."""
    recorder = Recorder()
    with pytest.raises(infermux.InputError):
        engine.create_session().predict(streamer=recorder)
    session = subject.session()
    for _ in session.stream(streamer=recorder, max_new_tokens=9):
        session.cancel()
    assert recorder.ends == 2
    recorder.put = lambda ids: 1 / 0
    with pytest.raises(ZeroDivisionError):
        subject.session().predict(streamer=recorder)
    assert recorder.ends == 3


@clause("T3", Feature.TOKEN_IDS)
def test_stops(subject):
    """With a stop string it gets only the tokens wholly before the stop, and the rest through `put_text`."""
    recorder = Recorder()
    subject.session("[stop across]").predict(stop="END!", streamer=recorder)
    assert (subject.engine.tokenizer.decode(recorder.generated), recorder.texts) == ("a", [" "])


@clause("T4")
def test_text_streamer(subject):
    """A `TextStreamer` gives the reply's text, and can be used again."""
    pieces = []
    streamer = infermux.TextStreamer(
        subject.engine.tokenizer, skip_prompt=True, callback_function=pieces.append
    )
    for prompt in (PROMPT, "[unicode]", "[thai]"):
        response = subject.session(prompt).predict(max_new_tokens=12, streamer=streamer)
        assert "".join(pieces) == response.text
        assert len(pieces) > 1
        pieces.clear()


@clause("T5")
def test_one_response_only(subject):
    """A streamer with several responses is refused."""
    with pytest.raises(infermux.UnsupportedFeatureError, match="streamer"):
        subject.session().predict(streamer=Recorder(), num_responses=2)
