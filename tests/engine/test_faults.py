"""A fault stays in the call that it struck."""

import hashlib
import itertools
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux_conformance.adapters import write_adapter

CALLS = {
    "predict": lambda session: session.predict(max_new_tokens=2),
    "stream": lambda session: list(session.stream(max_new_tokens=2)),
    "a left stream": lambda session: (next(kept := session.stream()), session.prefill(), kept),
    "add": lambda session: session.add_query_chunk(" the"),
    "rewind": lambda session: session.rewind(1),
    "prefill": lambda session: session.prefill(),
    "clone": lambda session: session.clone(),
    "next_logprobs": lambda session: session.next_logprobs([70, 71]),
}


def interrupted(call, session, moment):
    """Raises where Python looks for signals: as a function starts, and after one that is written in C."""
    moments = itertools.count()

    def profile(frame, event, _):
        if (
            event in ("call", "c_return")
            and "infermux" in frame.f_code.co_filename
            and next(moments) == moment
        ):
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call(session)
    except KeyboardInterrupt as interrupt:
        return interrupt  # With its traceback, as an interactive prompt keeps it.
    finally:
        sys.setprofile(None)
    return next(moments) > moment  # A finalizer swallows it.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_at_any_moment_leaves_the_session_usable(toy, call):
    engine = toy()
    for moment in itertools.count():
        session = engine.create_session()
        session.add_query_chunk("Hello world")
        if not (interrupt := interrupted(call, session, moment)):
            break
        fresh = engine.create_session()
        session.prefill()
        fresh.add_tokens(session.token_ids)
        replies = [each.predict(max_new_tokens=2).token_ids for each in (session, fresh)]
        assert replies[0] == replies[1], interrupt
    assert moment > 10


def test_a_step_that_fails_for_one_session_spares_the_others(toy):
    engine, poison, joined = toy(), 99, threading.Event()
    forward, sizes = engine.toy.forward, []

    def failing(steps):
        joined.wait(60)
        results = forward(steps)
        if any(poison in step.tokens for step in steps):
            sizes.append(len(steps))
            raise OverflowError
        return results

    def start(engine, token):
        session = engine.create_session()
        session.add_tokens([70, token])
        return session.predict_async(lambda _: None, max_new_tokens=200)

    engine.toy.forward = failing
    futures = [start(engine, token) for token in (71, 72, poison)]
    joined.set()
    assert isinstance(futures[2].exception(60), infermux.InferenceError)
    assert sizes[0] > 1
    for future, token in zip(futures, (71, 72), strict=False):
        assert future.result(60).token_ids == start(toy(), token).result(60).token_ids


@pytest.fixture
def adapting(checkpoint):
    with infermux.load(checkpoint, backend="reference", supported_lora_ranks=[4]) as engine:
        yield engine


@pytest.mark.parametrize("alpha", [1e30, 1e38, 1e308, -1e30])
def test_an_adapter_whose_scale_overflows_is_refused(adapting, checkpoint, tmp_path, alpha):
    with pytest.raises(infermux.ModelError, match="lora_alpha"):
        adapting.create_session(lora_path=write_adapter(tmp_path, checkpoint, lora_alpha=alpha))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("index", [0, -1])
def test_an_adapter_whose_training_diverged_is_refused(adapting, checkpoint, tmp_path, value, index):
    path = write_adapter(tmp_path, checkpoint) / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors[sorted(tensors)[index]][0, 0] = value
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(infermux.ModelError):
        adapting.create_session(lora_path=tmp_path)


def test_an_adapters_file_is_hashed_once_until_it_changes(adapting, checkpoint, tmp_path, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: hashed.append(1) or file_digest(file, name)
    )
    paths = [write_adapter(tmp_path / str(seed), checkpoint, seed=seed) for seed in (1, 2)]

    def scores(path):
        return adapting.create_session(lora_path=path).clone().next_logprobs([70, 71]).tolist()

    first, second, *again = map(scores, paths * 3)
    assert again == [first, second] * 2
    assert len(hashed) == 2
    assert scores(write_adapter(paths[0], checkpoint, seed=2)) == second != first
