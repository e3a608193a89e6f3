"""Session: sampling"""

import numpy as np
import pytest

import infermux
from infermux import Feature
from infermux_conformance.clauses import clause
from infermux_conformance.subject import PROMPT

_HOT = {"temperature": 1.0, "top_k": 20}


@clause("R1", Feature.LOGITS)
def test_seeds(subject):
    """A seed repeats its reply, in another process too, and in float32 gives the `reference` backend's.
    Without one, replies vary, and the seed used is reported."""

    def reply(seed, engine=None):
        return subject.session(engine=engine, seed=seed, **_HOT).predict(max_new_tokens=16)

    printed = subject.run_python(f"""
        session = engine.create_session(seed=1, **{_HOT})
        session.add_query_chunk({PROMPT!r})
        print(session.predict(max_new_tokens=16).token_ids)
    """)
    assert printed.strip() == str(reply(1).token_ids)
    assert reply(1).token_ids != reply(2).token_ids
    unseeded = [reply(None), reply(None)]
    assert unseeded[0].token_ids != unseeded[1].token_ids
    assert reply(unseeded[0].seed).token_ids == unseeded[0].token_ids
    if subject.exact:
        assert reply(1).token_ids == reply(1, subject.oracle).token_ids


@clause("R2", Feature.LOGITS)
def test_random_state(subject):
    """The random state follows the reply: splitting it, cancelling it or cloning changes no token, and a
    clone with a new seed diverges."""
    whole = subject.session(seed=3, **_HOT).predict(max_new_tokens=14).token_ids
    session = subject.session(seed=3, **_HOT)
    begun = session.predict(max_new_tokens=3).token_ids
    begun += next(session.stream(max_new_tokens=9)).token_ids
    same, other = session.clone(), session.clone(seed=4)
    assert begun + same.predict(max_new_tokens=10).token_ids == whole
    assert begun + other.predict(max_new_tokens=10).token_ids != whole


@clause("R3", Feature.LOGITS)
def test_the_order_of_filters(subject):
    """The order is bias, temperature, top-k, top-p, min-p: of .4 .3 .2 .1, top-k 2 with top-p .5 leaves
    one."""
    session = subject.session()
    history, tokens = session.token_ids, subject.engine.tokenizer.encode("bcde")
    before = subject.engine.create_session().next_logprobs(history)[-1]
    bias = {t: 50 + np.log(p) - before[t] for t, p in zip(tokens, (0.4, 0.3, 0.2, 0.1), strict=True)}

    def drawn(**filters):
        response = session.clone(seed=0).predict(
            max_new_tokens=1, num_responses=48, temperature=1, logit_bias=bias, **filters
        )
        return {candidate.token_ids[0] for candidate in response.candidates}

    assert drawn() == set(tokens)
    assert drawn(top_p=0.5) == drawn(top_k=2) == drawn(min_p=0.62) == set(tokens[:2])
    assert drawn(top_k=2, top_p=0.5) == {tokens[0]}


@clause("R4", Feature.LOGITS)
@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties(subject, penalty):
    """Each penalty, when large, keeps a reply from repeating a token."""
    plain = subject.session().predict(max_new_tokens=14).token_ids
    assert len(set(plain)) < len(plain)
    penalised = subject.session(**{penalty: 1000}).predict(max_new_tokens=14).token_ids
    assert len(set(penalised)) == len(penalised)


@clause("R5", Feature.LOGITS)
def test_logprobs(subject):
    """`logprobs` gives each token's log-probability and the top k, under the model itself."""
    session = subject.session(seed=1, temperature=2, top_k=3)
    history = session.token_ids
    response = session.predict(max_new_tokens=5, logprobs=4)
    expected = subject.engine.create_session().next_logprobs(history + response.token_ids)[
        len(history) - 1 : -1
    ]
    assert [entry.token_id for entry in response.logprobs] == response.token_ids
    for entry, row in zip(response.logprobs, expected, strict=True):
        wanted = [row[entry.token_id], *np.sort(row)[:-5:-1]]
        actual = [entry.logprob, *(logprob for _, logprob in entry.top)]
        np.testing.assert_allclose(actual, wanted, atol=0.005 if subject.exact else 0.3)


@clause("R6")
def test_several_responses(subject):
    """Of several responses, the first equals the single one and alone joins the history. Each one's last
    chunk has its finish reason."""
    options = {"seed": 5, **_HOT} if Feature.LOGITS in subject.declared and subject.exact else {}
    single, session = subject.session(**options), subject.session(**options)
    chunks = list(session.stream(max_new_tokens=8, num_responses=3))
    candidates = chunks[-1].response.candidates
    assert [chunk.done for chunk in chunks].count(True) == 1
    for index, candidate in enumerate(candidates):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text for chunk in own) == candidate.text
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [candidate.finish_reason]
    if options:
        assert candidates[0].text == chunks[-1].response.text == single.predict(max_new_tokens=8).text
        assert session.token_ids == single.token_ids
        assert len({candidate.text for candidate in candidates}) == 3
    else:
        subject.assert_greedy(PROMPT, chunks[-1].response)


@clause("R7")
def test_sampling_is_honoured_or_refused(subject):
    """A sampling option changes the reply, or is refused by name. It is never ignored."""
    greedy = subject.session().predict(max_new_tokens=12).text
    try:
        hot = subject.session(temperature=5.0).predict(max_new_tokens=12).text
    except infermux.UnsupportedFeatureError as error:
        assert "temperature" in str(error)
        return
    assert hot != greedy, "temperature=5 gave the greedy reply"
    for name, value in (("top_k", 1), ("top_p", 0.001), ("min_p", 1.0)):
        try:
            response = subject.session(temperature=5.0, **{name: value}).predict(max_new_tokens=12)
        except infermux.UnsupportedFeatureError as error:
            assert name in str(error)
        else:
            assert response.text == greedy, f"{name}={value} should leave only the greedy token"
