"""Session: any order of calls"""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    initialize,
    rule,
    run_state_machine_as_test,
)

from infermux import Feature
from infermux_conformance.clauses import clause

_TEXTS = st.sampled_from(["b", " world", "Hel", "lo the ferry", ", the north light to the winter island."])
_SETTINGS = settings(
    max_examples=12,
    stateful_step_count=16,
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
    sessions = Bundle("sessions")

    def __init__(self, subject):
        super().__init__()
        self.subject = subject
        self.has_ids = Feature.TOKEN_IDS in subject.declared

    @initialize(target=sessions, text=_TEXTS)
    def first(self, text):
        return self.create(text)

    @rule(target=sessions, text=_TEXTS)
    def create(self, text):
        return Tracked(self.subject.session(text), text)

    @rule(tracked=sessions, text=_TEXTS, prefill=st.booleans())
    def add(self, tracked, text, prefill):
        if len(tracked.text) < 200:
            tracked.session.add_query_chunk(text)
            tracked.text += text
        if prefill:
            tracked.session.prefill()

    @rule(tracked=sessions, count=st.integers(1, 4))
    def predict(self, tracked, count):
        history = self.history(tracked)
        response = tracked.session.predict(max_new_tokens=count)
        self.subject.assert_greedy(history, response)
        tracked.text += response.text

    @rule(tracked=sessions, after=st.integers(0, 2))
    def cancel(self, tracked, after):
        stream = tracked.session.stream(max_new_tokens=12)
        chunks = [next(stream) for _ in range(after)]
        tracked.session.cancel()
        chunks += stream
        assert chunks[-1].finish_reason == "cancelled"
        tracked.text += "".join(chunk.text for chunk in chunks)

    @rule(target=sessions, tracked=sessions)
    def clone(self, tracked):
        return Tracked(tracked.session.clone(), tracked.text)

    @rule(tracked=sessions, count=st.integers(1, 20))
    def rewind(self, tracked, count):
        if self.has_ids:
            kept = self.history(tracked)[:-count] or self.history(tracked)[:1]
            tracked.session.rewind(len(kept))
            tracked.text = self.subject.engine.tokenizer.decode(kept)

    @rule(tracked=consumes(sessions))
    def close(self, tracked):
        self.predict(tracked, 2)
        tracked.session.close()

    def history(self, tracked):
        if not self.has_ids:
            return tracked.text
        assert self.subject.engine.tokenizer.decode(tracked.session.token_ids) == tracked.text
        return tracked.session.token_ids


@clause("A1")
def test_any_order(subject):
    """After any order of add, prefill, predict, cancel, clone, rewind and close, each session answers as a
    new one with its history would."""
    run_state_machine_as_test(lambda: Sessions(subject), settings=_SETTINGS)
