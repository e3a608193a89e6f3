"""The backend under test, and what the clauses need to judge it."""

import functools
import json
import subprocess
import sys
import textwrap

import numpy as np

import infermux
from infermux import Feature
from infermux.plugin import DecoderEngine
from infermux_conformance.clauses import DECODER

PROMPT = "Hello world, the ferry to the island"
OTHER_PROMPT = "the north light, the winter stone"
#: In log-probability, for float32.
TOLERANCE = 0.005
_KL_LIMITS = {"float16": 0.001, "bfloat16": 0.01, "int8": 0.02, "int4": 0.5}
# Two tokens this close in log-probability may swap when the same sums are done in another order.
_NEAR_TIE = {True: 0.001, False: 0.15}


class Subject:
    def __init__(self, backend, settings, checkpoint):
        self.backend = backend
        self.settings = settings
        self.checkpoint = checkpoint
        try:
            self.engine = self.load(weights="float32")
            self.settings["weights"] = "float32"
        except infermux.UnsupportedFeatureError:  # The device has none, so it is judged by KL.
            self.engine = self.load()
        self.exact = self.engine.info.weights == "float32"
        self.declared = {
            *self.engine.info.features,
            *([DECODER] if isinstance(self.engine, DecoderEngine) else []),
        }

    def load(self, **changes):
        return infermux.load(**self.settings | changes)

    def session(self, text=PROMPT, *, engine=None, **options):
        session = (engine or self.engine).create_session(**options)
        session.add_query_chunk(text)
        return session

    def chat(self, *contents, engine=None, **options):
        """The user and the assistant take turns."""
        session = (engine or self.engine).create_session(**options)
        for index, content in enumerate(contents):
            session.add_message(("user", "assistant")[index % 2], content)
        return session

    def assert_greedy(self, history, response):
        """`response` is what a new session answers to `history`: text, token ids or messages."""
        count = response.metrics.num_generated_tokens // len(response.candidates)
        with self.engine.create_session() as fresh:
            if isinstance(history, str):
                fresh.add_query_chunk(history)
            elif isinstance(history[0], int):
                fresh.add_tokens(history)
            else:
                for message in history:
                    fresh.add_message(message.role, message.content)
            if Feature.LOGITS not in self.declared:
                assert response.text == fresh.predict(max_new_tokens=count).text, f"after {history!r}"
                return
            expected = fresh.predict(max_new_tokens=count, logprobs=3)
        for actual, wanted in zip(response.token_ids, expected.logprobs, strict=False):
            if actual != wanted.token_id:
                gap = wanted.logprob - dict(wanted.top).get(actual, -np.inf)
                assert gap < _NEAR_TIE[self.exact], (
                    f"after {history!r} came {response.token_ids}, but anew {expected.token_ids}"
                )
                return
        assert (response.token_ids, response.text) == (expected.token_ids, expected.text)

    @functools.cached_property
    def oracle(self):
        return infermux.load(self.checkpoint, backend="reference", device="cpu", weights="float32")

    def assert_reference(self, ids, logits, what, *, weights=None):
        """`logits` follow the last `len(logits)` of `ids`, as the `reference` backend computes them."""
        with self.oracle.create_session() as session:
            expected = session.next_logprobs(ids)[len(ids) - len(logits) :]
        actual = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        assert actual.shape == expected.shape, what
        weights = weights or self.engine.info.weights
        if weights == "float32":
            for position, error in enumerate(np.abs(actual - expected).max(axis=-1), len(ids) - len(logits)):
                assert error < TOLERANCE, (
                    f"{what}: at position {position}, log-probabilities are off by {error:.3g}"
                )
        else:
            divergence = (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()
            # One row is a noisy sample of the mean.
            limit = _KL_LIMITS[weights] * (1 if len(logits) >= 32 else 4)
            assert divergence < limit, f"{what}: KL is {divergence:.3g} in {weights}"

    def tokens(self, count, seed=0):
        """Ids that stay clear of the scripts."""
        choices = self.oracle.tokenizer.encode("Hello world the ferry island winter stone,.bcdefghijklmnopq")
        return np.random.default_rng(seed).choice(choices, count).tolist()

    def run_python(self, code):
        """What `code` prints in a new process, where `engine` is loaded. A hang or a crash fails."""
        settings = json.dumps(self.settings, default=str)
        script = f"import infermux, json\nengine = infermux.load(**json.loads({settings!r}))\n"
        done = subprocess.run(
            [sys.executable, "-c", script + textwrap.dedent(code)],
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )
        assert done.returncode == 0, f"the process ended with {done.returncode}: {done.stderr}"
        return done.stdout


class Recorder:
    """A `Streamer` that keeps its calls."""

    def __init__(self):
        self.puts, self.texts, self.ends = [], [], 0

    def put(self, token_ids):
        self.puts.append(token_ids)

    def put_text(self, text):
        self.texts.append(text)

    def end(self):
        self.ends += 1

    @property
    def generated(self):
        return [token for ids in self.puts[1:] for token in ids]
