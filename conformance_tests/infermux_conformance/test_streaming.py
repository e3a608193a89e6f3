"""Session: streams, stops and interruptions"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infermux
from infermux import Feature
from infermux_conformance.clauses import DECODER, clause
from infermux_conformance.probes import spying
from infermux_conformance.subject import OTHER_PROMPT, PROMPT

_PATIENCE_SECONDS = 120


def _by_iterator(session, **request):
    return list(session.stream(**request))


def _by_callback(session, **request):
    chunks = []
    response = session.predict_async(chunks.append, **request).result(_PATIENCE_SECONDS)
    assert response == chunks[-1].response
    return chunks


def _by_async_iterator(session, **request):
    async def read():
        return [chunk async for chunk in session.astream(**request)]

    return asyncio.run(read())


def _assert_history_is(subject, session, chunks):
    """The prompt and `chunks`, exactly; and the next call works."""
    history = PROMPT + "".join(chunk.text for chunk in chunks)
    if Feature.TOKEN_IDS in subject.declared:
        history = subject.engine.tokenizer.encode(PROMPT) + [i for chunk in chunks for i in chunk.token_ids]
        assert session.token_ids == history
    subject.assert_greedy(history, session.predict(max_new_tokens=3))


@clause("G1")
@pytest.mark.parametrize("read", [_by_iterator, _by_callback, _by_async_iterator])
def test_streams(subject, read):
    """`stream`, `astream` and `predict_async` give `predict`'s reply in chunks. Only the last is `done`, and
    it has the finish reason and the response."""
    for count in (1, 2, 9):
        session = subject.session()
        chunks = read(session, max_new_tokens=count)
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True], f"of {count} tokens"
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
        assert "".join(chunk.text for chunk in chunks) == chunks[-1].response.text
        subject.assert_greedy(PROMPT, chunks[-1].response)
        _assert_history_is(subject, session, chunks)


@clause("G2")
def test_split_characters(subject):
    """No chunk holds half a character, and text without spaces comes as it is made."""
    for trigger, expected in (("[unicode]", ["很", "🙂"]), ("[thai]", ["ส", "วัส", "ดี"])):
        chunks = list(subject.session(trigger).stream())
        assert [chunk.text for chunk in chunks if chunk.text] == expected
        assert chunks[-1].response.text == "".join(expected)


@clause("G3")
def test_end_tokens(subject):
    """A reply stops at any of the model's end tokens. It is among the ids, and not in the text."""
    for trigger, text, count in (("[near stop]", "a EN", 3), ("[other end]", "bye", 2)):
        response = subject.session(trigger).predict()
        assert (response.text, response.finish_reason) == (text, "stop")
        assert response.metrics.num_generated_tokens == count
        if Feature.TOKEN_IDS in subject.declared:
            assert response.token_ids[-1] in subject.engine.tokenizer.eos_ids
            assert len(subject.session(trigger).predict(ignore_eos=True, max_new_tokens=6).token_ids) == 6


@clause("G4")
@pytest.mark.parametrize(
    ("trigger", "kept"), [("[near stop]", "a EN"), ("[stop inside]", "a "), ("[stop across]", "a ")]
)
def test_stop_strings(subject, trigger, kept):
    """Text is cut exactly before a stop string. No chunk or streamer gets a part of it, nor does the
    history."""
    session, streamed = subject.session(trigger), []
    streamer = infermux.TextStreamer(
        subject.engine.tokenizer, skip_prompt=True, callback_function=streamed.append
    )
    chunks = list(session.stream(stop="END!", streamer=streamer))
    response = chunks[-1].response
    assert ("".join(chunk.text for chunk in chunks), "".join(streamed), response.text) == (kept,) * 3
    assert response.finish_reason == "stop"
    if Feature.TOKEN_IDS in subject.declared:
        assert subject.engine.tokenizer.decode(session.token_ids) == trigger + kept
        subject.assert_greedy(session.token_ids, session.predict(max_new_tokens=2))


@clause("G5")
def test_cancel(subject):
    """`cancel`, from any thread, ends the reply at once. The history is what was delivered."""
    session, chunks = subject.session(), []
    for chunk in session.stream(max_new_tokens=40):
        chunks.append(chunk)
        if len(chunks) == 2:
            with ThreadPoolExecutor() as pool:
                pool.submit(session.cancel).result()
    assert [chunk.finish_reason for chunk in chunks] == [None, None, "cancelled"]
    assert chunks[-1].response.text == "".join(chunk.text for chunk in chunks)
    session.cancel()  # With nothing running, it does nothing.
    _assert_history_is(subject, session, chunks)


@clause("G6", DECODER)
@pytest.mark.parametrize("call", ["prefill", "predict"])
def test_cancel_within_a_step(subject, call):
    """A cancel ends a prefill within one step, and leaves the session as it was."""
    with subject.load(sequence_batch_size=2) as engine:
        session = subject.session(engine=engine)
        with spying(engine) as spy:
            spy.before = session.cancel
            response = getattr(session, call)()
        assert len(spy.calls) == 1
        assert call == "prefill" or (response.finish_reason, response.text) == ("cancelled", "")
        _assert_history_is(subject, session, [])


@clause("G7")
@pytest.mark.parametrize("ending", ["dropped", "kept", "closed"])
def test_abandoned_streams(subject, ending):
    """A stream may be left at any chunk. Steps that ran ahead are undone, and the next call works."""
    session = subject.session()
    stream = session.stream(max_new_tokens=40)
    chunks = [next(stream), next(stream)]
    subject.session().predict(max_new_tokens=8)  # Time to run ahead.
    if ending == "dropped":
        del stream
    elif ending == "closed":
        stream.close()
    _assert_history_is(subject, session, chunks)


@clause("G8")
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_callbacks_that_raise(subject, error):
    """A callback's exception, or Ctrl-C, reaches the caller unchanged. The history is what was delivered."""
    session, chunks = subject.session(), []

    def callback(chunk):
        chunks.append(chunk)
        if len(chunks) == 3:
            raise error

    assert session.predict_async(callback, max_new_tokens=40).exception(_PATIENCE_SECONDS) is error
    _assert_history_is(subject, session, chunks)


@clause("G9", DECODER)
@pytest.mark.parametrize("fault", [lambda results: [logits * np.nan for logits in results], lambda _: 1 / 0])
def test_runtime_failures(subject, engine, fault):
    """A runtime's exception, or NaN logits, give an `InferenceError`. What was delivered stays, and no
    more."""
    for good_steps, read in ((0, "stream"), (2, "stream"), (2, "predict")):
        session, chunks = subject.session(), []
        with spying(engine) as spy, pytest.raises(infermux.InferenceError):
            spy.after = lambda results, n=good_steps, spy=spy: (
                fault(results) if len(spy.calls) > n else results
            )
            chunks.extend(getattr(session, read)(max_new_tokens=9))
        assert len(chunks) == (good_steps if read == "stream" else 0)
        _assert_history_is(subject, session, chunks)


@clause("G10")
def test_sessions_in_turns(subject):
    """Sessions that take turns, or run on several threads, each equal their run alone."""
    prompts = [PROMPT, OTHER_PROMPT, "Hello world"]
    streams = [subject.session(prompt).stream(max_new_tokens=8) for prompt in prompts]
    *_, last_chunks = zip(*streams, strict=True)
    with ThreadPoolExecutor(len(prompts)) as pool:
        threaded = list(pool.map(lambda prompt: subject.session(prompt).predict(max_new_tokens=12), prompts))
    for prompt, chunk, response in zip(prompts, last_chunks, threaded, strict=True):
        subject.assert_greedy(prompt, chunk.response)
        subject.assert_greedy(prompt, response)


@clause("G11")
def test_two_threads_in_one_session(subject):
    """A second thread's call on a busy session gets `SessionBusyError`, and harms nothing."""
    session = subject.session()
    stream = session.stream(max_new_tokens=5)
    next(stream)
    with ThreadPoolExecutor() as pool:
        for call in (session.predict, session.clone, lambda: session.add_query_chunk("b")):
            assert isinstance(pool.submit(call).exception(), infermux.SessionBusyError)
    subject.assert_greedy(PROMPT, list(stream)[-1].response)


@clause("G12", DECODER)
def test_the_event_loop_keeps_running(subject, engine):
    """Other tasks run during every step of `astream`, from `add_message` through the prefill to the end."""
    ticked, missed = threading.Event(), []

    def wait_for_a_tick():
        ticked.clear()
        missed.append(not ticked.wait(10))

    async def tick():
        while True:
            await asyncio.sleep(0.01)
            ticked.set()

    async def main():
        ticker = asyncio.create_task(tick())
        chunks = [chunk async for chunk in subject.chat(PROMPT).astream(max_new_tokens=3)]
        ticker.cancel()
        return chunks

    with spying(engine) as spy:
        spy.before = wait_for_a_tick
        assert asyncio.run(main())[-1].done
    assert missed == [False] * 3
