"""Engine"""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import infermux
from infermux import Feature
from infermux.loading import machine
from infermux_conformance.checkpoint import END, OTHER_END, WINDOW
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.probes import bytes_for, decoder_of, spying
from infermux_conformance.subject import OTHER_PROMPT, PROMPT


@clause("E1")
def test_protocols(subject, engine):
    """It and its sessions and metrics fulfil the protocols, and `info` says what runs."""
    session = subject.session()
    assert isinstance(engine, infermux.Engine)
    assert isinstance(session, infermux.Session)
    assert isinstance(session.predict(max_new_tokens=1).metrics, infermux.PerfMetrics)
    assert engine.info.backend == subject.backend.name
    assert 64 <= engine.info.max_num_tokens <= WINDOW


@clause("E2", Feature.TOKEN_IDS)
def test_tokenizer(subject, engine):
    """Its tokenizer gives the model's ids, decodes them again, and knows its end tokens and their bytes."""
    tokenizer, expected = engine.tokenizer, subject.oracle.tokenizer
    for text in ("b", PROMPT, "“hi” 很🙂\n"):
        ids = tokenizer.encode(text)
        assert ids == expected.encode(text)
        assert tokenizer.decode(ids) == text
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    assert set(tokenizer.eos_ids) == set(expected.encode(END + OTHER_END))
    assert tokenizer.encode(END, special=False) == expected.encode(END, special=False)
    assert tokenizer.decode(expected.encode(f"b{END}")) == "b"
    assert tokenizer.decode(expected.encode(f"b{END}"), skip_special_tokens=False) == f"b{END}"


@clause("E3")
def test_max_num_tokens(subject):
    """Input past `max_num_tokens` is refused with both counts and changes nothing. A reply ends at the
    limit."""
    with subject.load(max_num_tokens=16) as engine:
        assert engine.info.max_num_tokens == 16
        session = engine.create_session()
        with pytest.raises(infermux.ContextOverflowError) as raised:
            session.add_query_chunk("b" * 20)
        assert (raised.value.needed, raised.value.limit) == (20, 16)
        session.add_query_chunk("b" * 10)
        response = session.predict(max_new_tokens=100)
        assert (response.metrics.num_generated_tokens, response.finish_reason) == (6, "length")
        subject.assert_greedy("b" * 10, response)
        with pytest.raises(infermux.ContextOverflowError):
            session.predict()


@clause("E4", DECODER)
@pytest.mark.parametrize("size", [1, 5])
def test_sequence_batch_size(subject, size):
    """`sequence_batch_size` bounds each prefill step, and does not change the reply."""
    with subject.load(sequence_batch_size=size) as engine, spying(engine) as spy:
        subject.assert_greedy(PROMPT, subject.session(engine=engine).predict(max_new_tokens=6))
        assert max(map(sum, spy.calls)) == size


@clause("E5")
def test_steps_per_sync(subject):
    """`num_decode_steps_per_sync` makes fewer hand-overs, and does not change the reply."""
    with subject.load(num_decode_steps_per_sync=4) as engine:
        chunks = list(subject.session(engine=engine).stream(max_new_tokens=11))
    assert len(chunks) <= 4
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].response.text
    subject.assert_greedy(PROMPT, chunks[-1].response)


@clause("E6", Feature.LOGITS)
def test_max_top_k(subject):
    """`max_top_k` refuses a larger `top_k`, and stands in for an unset one."""
    with subject.load(max_top_k=1) as engine:
        with pytest.raises(infermux.ConfigError, match="max_top_k"):
            engine.create_session(top_k=2)
        with pytest.raises(infermux.ConfigError, match="max_top_k"):
            subject.session(engine=engine).predict(top_k=0)
        subject.assert_greedy(PROMPT, subject.session(engine=engine, temperature=5).predict(max_new_tokens=8))


@clause("E7", DECODER)
def test_kv_cache_bytes(subject):
    """Where `kv_cache_bytes` is too small for all sessions, they wait or are replayed, and no reply
    changes."""
    budget = bytes_for(decoder_of(subject.engine).info, tokens=64, caches=1)
    prompts = [f"{letter} {PROMPT} {OTHER_PROMPT}." for letter in "bcd"]
    with subject.load(kv_cache_bytes=budget) as engine, spying(engine) as spy, ThreadPoolExecutor() as pool:
        assert engine.info.max_num_tokens <= 64
        sessions = [subject.session(prompt, engine=engine) for prompt in prompts]
        for _ in range(2):
            histories = [session.token_ids for session in sessions]
            responses = pool.map(lambda session: session.predict(max_new_tokens=8), sessions)
            for history, response in zip(histories, responses, strict=True):
                subject.assert_greedy(history, response)
        assert spy.computed > sum(len(session.token_ids) for session in sessions), "nothing was evicted"


@clause("E8")
def test_threads(subject, monkeypatch):
    """Unless `threads` is set, it takes as many as the process may use, also under a container's quota."""
    monkeypatch.setattr(machine, "default_threads", lambda: 1)
    with subject.load() as engine:
        assert engine.info.threads == 1
        subject.assert_greedy(PROMPT, subject.session(engine=engine).predict(max_new_tokens=4))


@clause("E9", DECODER)
def test_one_worker(subject, engine):
    """One thread makes every call of the decoder, and users' callbacks never run on it."""
    callers = {threading.current_thread()}
    with spying(engine) as spy:
        subject.session().predict(max_new_tokens=2)
        subject.session().predict_async(
            lambda _: callers.add(threading.current_thread()), max_new_tokens=2
        ).result()
    assert len(spy.threads) == 1
    assert not spy.threads & callers


@clause("E10")
def test_close(subject):
    """Closing ends running replies, may be done twice, and makes later calls raise `ClosedError`."""
    engine = subject.load()
    closed, running = subject.session(engine=engine), subject.session(engine=engine)
    closed.predict(max_new_tokens=1)
    closed.close()
    closed.close()
    with pytest.raises(infermux.ClosedError):
        closed.predict()
    stream = running.stream()
    next(stream)
    engine.close()
    engine.close()
    assert list(stream)[-1].finish_reason == "cancelled"
    for call in (engine.create_session, running.predict, running.clone):
        with pytest.raises(infermux.ClosedError):
            call()
    running.close()


@clause("E11")
def test_no_leaks(subject):
    """Closing leaves no thread, open file or decoder behind."""

    def use():
        with subject.load() as engine:
            subject.session(engine=engine).predict(max_new_tokens=2)
            decoder = weakref.ref(decoder_of(engine)) if DECODER in subject.declared else lambda: None
        gc.collect()
        assert decoder() is None, "something still holds the decoder"
        process = psutil.Process()
        return threading.active_count(), process.num_fds() if psutil.POSIX else len(process.open_files())

    threads, files = use()  # A runtime may keep what it made on first use.
    use()
    threads_later, files_later = use()
    assert threads_later <= threads
    assert files_later <= files


@clause("E12", DECODER)
def test_sessions_give_back_their_caches(subject):
    """Sessions that are closed, or merely dropped, give their caches back, so any number can follow each
    other."""
    with subject.load() as engine:
        decoder, caches = decoder_of(engine), []
        new_cache = decoder.new_cache
        decoder.new_cache = lambda spec: caches.append(weakref.ref(cache := new_cache(spec))) or cache
        for count in range(12):
            session = subject.session(engine=engine)
            session.predict(max_new_tokens=1)
            if count % 2:
                session.close()
        gc.collect()
        session.close()  # Waits for the worker.
        gc.collect()
        assert [cache() for cache in caches] == [None] * 12, "something still holds a closed cache"


@clause("E13")
def test_fork_and_exit(subject):
    """In a forked child a call answers or raises a typed error, and the parent goes on. A program that ends
    in the middle of a reply exits cleanly."""
    if not hasattr(os, "fork"):
        not_applicable("this system has no fork")
    printed = subject.run_python("""
        import os, signal, threading
        session = engine.create_session()
        session.add_query_chunk("[other end]")
        if not os.fork():
            signal.alarm(20)
            try:
                session.predict()
            except infermux.InfermuxError:
                pass
            os._exit(0)
        print(os.wait()[1], session.predict().text)
        running = threading.Event()
        session.add_query_chunk("Hello world")
        session.predict_async(lambda chunk: running.set())
        running.wait()
    """)
    assert printed.split() == ["0", "bye"]
