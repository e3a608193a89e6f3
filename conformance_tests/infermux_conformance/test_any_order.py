"""Session: any order of calls"""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from infermux import Feature
from infermux_conformance.clauses import clause

_TEXTS = st.sampled_from(["b", " world", "Hel", "lo the ferry", ", the north light to the winter island."])
_WHICH = st.integers(0, 3)
_SETTINGS = settings(
    max_examples=25,
    stateful_step_count=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
)


class Tracked:
    """A session, beside the text that it should hold."""

    def __init__(self, session, text):
        self.session, self.text = session, text


class Sessions(RuleBasedStateMachine):
    def __init__(self, subject):
        super().__init__()
        self.subject = subject
        self.has_ids = Feature.TOKEN_IDS in subject.declared
        self.live = []

    def pick(self, which):
        return self.live[which % len(self.live)]

    @initialize(text=_TEXTS)
    def start_with_a_clone(self, text):
        self.live.append(Tracked(self.subject.session(text), text))
        self.clone(0)

    @rule(which=_WHICH, text=_TEXTS, prefill=st.booleans())
    def add(self, which, text, prefill):
        tracked = self.pick(which)
        if len(tracked.text) < 200:
            tracked.session.add_query_chunk(text)
            tracked.text += text
        if prefill:
            tracked.session.prefill()

    @rule(which=_WHICH, count=st.integers(1, 3))
    def predict(self, which, count):
        tracked = self.pick(which)
        history = tracked.session.token_ids or tracked.text
        response = tracked.session.predict(max_new_tokens=count)
        self.subject.assert_greedy(history, response)
        tracked.text += response.text

    @rule(which=_WHICH, after=st.integers(0, 2))
    def cancel(self, which, after):
        tracked = self.pick(which)
        stream = tracked.session.stream(max_new_tokens=12)
        chunks = [next(stream) for _ in range(after)]
        tracked.session.cancel()
        chunks += stream
        assert chunks[-1].finish_reason == "cancelled"
        tracked.text += "".join(chunk.text for chunk in chunks)

    @precondition(lambda self: len(self.live) < 4)
    @rule(which=_WHICH)
    def clone(self, which):
        self.live.append(Tracked(self.pick(which).session.clone(), self.pick(which).text))

    @precondition(lambda self: self.has_ids)
    @rule(which=_WHICH, count=st.integers(1, 20))
    def rewind(self, which, count):
        tracked = self.pick(which)
        kept = tracked.session.token_ids[:-count] or tracked.session.token_ids[:1]
        tracked.session.rewind(len(kept))
        tracked.text = self.subject.engine.tokenizer.decode(kept)

    @precondition(lambda self: len(self.live) > 1)
    @rule(which=_WHICH)
    def close(self, which):
        self.live.pop(which % len(self.live)).session.close()

    @invariant()
    def histories_hold(self):
        for tracked in self.live if self.has_ids else ():
            assert self.subject.engine.tokenizer.decode(tracked.session.token_ids) == tracked.text

    def teardown(self):
        for which, tracked in enumerate(self.live):
            self.predict(which, 2)
            tracked.session.close()


@clause("A1")
def test_any_order(subject):
    """After any order of add, prefill, predict, cancel, clone, rewind and close, each session answers as a
    new one with its history would."""
    run_state_machine_as_test(lambda: Sessions(subject), settings=_SETTINGS)
