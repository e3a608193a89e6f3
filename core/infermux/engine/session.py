"""The calls of a `Session`, written once over a history and a source of tokens."""

import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.errors import ConfigError, InputError, UnsupportedFeatureError, reraised_as
from infermux.contract.protocols import Content, Floats, Streamer
from infermux.contract.results import Chunk, Feature, Message, Response, ToolCall
from infermux.contract.settings import Request, SessionOptions
from infermux.engine.delivery import Delivery
from infermux.engine.generation.loop import Plan, Report, Start, generate
from infermux.engine.generation.text_only import TextWriter
from infermux.engine.guard import Guard
from infermux.engine.history.messages import parse_message
from infermux.engine.history.raw import History, require_position
from infermux.engine.history.saved.conversion import restored_history, saved_history
from infermux.engine.history.saved.format import SavedSession, write_session
from infermux.engine.history.text import TextHistory, hidden
from infermux.engine.planning import RandomState, plan_generation
from infermux.engine.streams import AsyncStream, Stream, read_all, read_in_background
from infermux.engine.worker.jobs import Job

if TYPE_CHECKING:
    from infermux.engine.engine import BaseEngine


class BaseSession(ABC):
    """All of `infermux.Session`, for a runtime that supplies `stream_text` and `size_in_tokens`."""

    def __init__(self, engine: "BaseEngine", options: SessionOptions) -> None:
        self.engine = engine
        self._limits = engine._limits
        self._worker = engine._worker
        self._options = options
        self._random = RandomState() if options.seed is None else RandomState(seed=options.seed)
        self._started = datetime.now()
        self._history = self._empty_history(is_chat=False)
        self._tokenization = 0.0  # Milliseconds since the last reply.
        self._guard = Guard(self._worker)

    @abstractmethod
    def size_in_tokens(self, text: str) -> int:
        """The token count of `text`. It is called on the caller's thread."""

    def stream_text(self, prompt: Prompt) -> Iterator[str]:
        """The reply, one token's text at a time, until the model ends it. It runs on the worker thread."""
        raise UnsupportedFeatureError(f"{type(self).__name__} does not define stream_text.")

    def prompt_size(self, prompt: Prompt) -> int:
        """The token count of `prompt`. Override it to count what the runtime's chat template adds."""
        texts = [prompt.text, *(message.text for message in prompt.messages), prompt.reply]
        return sum(self.size_in_tokens(text) for text in texts if text)

    @property
    def token_ids(self) -> list[int] | None:
        return list(self._delivered().ids) if Feature.TOKEN_IDS in self.engine.info.features else None

    @property
    def messages(self) -> list[Message]:
        return self._delivered().messages

    def add_query_chunk(self, text: str) -> None:
        with self._editing():
            if self._limits.require_text(text):
                self._keep(self._history.with_text(text))

    def add_tokens(self, ids: Iterable[int]) -> None:
        if Feature.TOKEN_IDS not in self.engine.info.features:
            raise hidden("add_tokens")
        with self._editing():
            if parsed := self._limits.parse_ids(ids):
                self._keep(self._history.with_tokens(parsed))

    def add_message(
        self,
        role: str,
        content: Content,
        *,
        tool_calls: Iterable[ToolCall | Mapping[str, Any]] | None = None,
        tool_call_id: str | None = None,
        reasoning: str | None = None,
    ) -> None:
        self._add([parse_message(self._limits, role, content, tool_calls, tool_call_id, reasoning)])

    def add_messages(self, messages: Iterable[Message]) -> None:
        with reraised_as(InputError, "add_messages takes a list of Message"):
            given = [(m.role, m.content, m.tool_calls, m.tool_call_id, m.reasoning) for m in messages]
        if given:
            self._add([parse_message(self._limits, *fields) for fields in given])

    def rewind(self, length: int | None = None, *, messages: int | None = None) -> None:
        if (length is None) == (messages is None):
            raise InputError("rewind takes either a length in tokens or messages=, and not both.")
        with self._editing():
            history = self._history
            if messages is not None:
                if history.length and not history.messages:
                    raise InputError("A raw session has no messages. Rewind it by a length in tokens.")
                count = require_position(messages, "messages", len(history.messages))
                self._history = history.first_messages(count) if count else self._empty_history(is_chat=False)
            elif not (length := require_position(length, "tokens", history.length)):
                self._history = self._empty_history(is_chat=False)
            elif length < history.length:
                self._history = history.first_tokens(length)

    def prefill(self) -> None:
        with self._guard.held():
            self._prefill(None)

    def clone(self, **options: Any) -> Self:
        changes = self._limits.parse_options(SessionOptions, options, "clone")
        with self._guard.held():
            clone = type(self)(self.engine, attrs.evolve(self._options, **changes))
            if changes.get("seed", self._random.seed) == self._random.seed:
                clone._random = self._random
            clone._started = self._started
            clone._inherit(self)
            self._prefill(clone)
            return clone

    def save(self, path: str | os.PathLike[str]) -> None:
        options = attrs.asdict(self._options, filter=lambda _, value: value is not None, recurse=False)
        with self._guard.held():
            saved = SavedSession(
                model=self.engine.info.model,
                tokenizer=self.engine._tokenizer_fingerprint,
                options=options,
                seed=self._random.seed,
                draws=self._random.draws,
                started=self._started,
                history=saved_history(self._history),
            )
        write_session(path, saved)

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        raise hidden("next_logprobs")

    def predict(self, **request: Any) -> Response:
        return read_all(self._begin(request, is_live=request.get("streamer") is not None))

    def stream(self, **request: Any) -> Stream:
        return Stream(self._begin(request, is_live=True), self._guard)

    def astream(self, **request: Any) -> AsyncStream:
        return AsyncStream(self._begin(request, is_live=True), self._guard)

    def predict_async(self, callback: Callable[[Chunk], object], **request: Any) -> Future[Response]:
        if not callable(callback):
            raise InputError(f"The callback must be a function of a chunk, not {callback!r:.80}.")
        return read_in_background(self._begin(request, is_live=True), callback)

    def cancel(self) -> None:
        self._guard.cancel()

    def close(self) -> None:
        if not self._worker.is_inherited:
            self._guard.close()
            self._release()
            self._worker.wait_for_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _restore(self, saved: SavedSession) -> None:
        self._started, self._random = saved.started, RandomState(seed=saved.seed, draws=saved.draws)
        self._keep(restored_history(self._empty_history(is_chat=bool(saved.history.messages)), saved.history))

    def _add(self, messages: Sequence[Message]) -> None:
        with self._editing():
            history = self._empty_history(is_chat=True) if self._history.is_empty else self._history
            self._keep(history.with_messages(messages))

    def _begin(self, request: dict[str, Any], *, is_live: bool) -> Delivery:
        """Check the request and hold the session for it. The work starts with the first read."""
        streamer = request.pop("streamer", None)
        if streamer is not None and not isinstance(streamer, Streamer):
            raise ConfigError(f"A streamer needs put(token_ids) and end(), and {streamer!r:.80} lacks one.")
        try:
            asked = self._limits.parse_options(Request, request, "request")
            if streamer is not None and asked.get("num_responses", 1) > 1:
                raise UnsupportedFeatureError(
                    "A streamer follows one response. For several, use stream() and each chunk's index."
                )
            self._guard.acquire()
            try:
                return self._delivery(asked, streamer, is_live=is_live)
            except BaseException:
                self._guard.release()
                raise
        except BaseException:
            if streamer is not None:
                streamer.end()
            raise

    def _delivery(self, asked: dict[str, Any], streamer: Streamer | None, *, is_live: bool) -> Delivery:
        started = time.perf_counter()
        plan = plan_generation(self._history, self._options, self._random, asked, self._limits)
        steps = functools.partial(
            generate,
            start=functools.partial(self._start, plan=plan),
            steps_per_sync=self.engine._steps_per_sync if is_live else None,
        )
        delivery = Delivery(
            plan=plan,
            job=Job(steps, self._worker.wake),
            streamer=streamer,
            is_live=is_live,
            has_ids=Feature.TOKEN_IDS in self.engine.info.features,
            metrics_type=self.engine._metrics_type,
            load_time=self.engine._load_time,
            tokenization=self._tokenization + (time.perf_counter() - started) * 1000,
            submit=self._worker.submit,
            on_end=functools.partial(self._commit, own_seed="seed" not in asked),
        )
        self._guard.delivery = delivery
        self._guard.watch(delivery.job)
        return delivery

    def _commit(self, delivery: Delivery, *, own_seed: bool) -> None:
        try:
            if reply := delivery.reply:
                self._history, self._tokenization = delivery.plan.history.with_reply(reply), 0.0
                if own_seed:
                    self._random = attrs.evolve(self._random, draws=delivery.plan.draws + delivery.draws)
        finally:
            self._guard.release()

    def _delivered(self) -> History:
        delivery = self._guard.delivery
        if delivery is not None and (reply := delivery.reply):
            return delivery.plan.history.with_reply(reply)
        return self._history

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._guard.held():
            started = time.perf_counter()
            yield
            self._tokenization += (time.perf_counter() - started) * 1000

    def _keep(self, history: History) -> None:
        if self._options.on_overflow == "drop_oldest":
            history = history.shortened_to(self._limits.max_num_tokens)
        self._limits.require_room(history.length)
        self._limits.require_ids(history.ids)
        self._history = history

    # A session with tokens and a KV cache overrides the rest.

    def _empty_history(self, *, is_chat: bool) -> History:
        return TextHistory(tokenizer=self.engine.tokenizer, bos_id=None, measure=self.prompt_size)

    def _inherit(self, parent: Self) -> None:
        self._keep(parent._history)

    def _start(self, report: Report, *, plan: Plan) -> Start:
        yield from ()
        return [TextWriter(plan, index, self.stream_text) for index in range(plan.request.num_responses)]

    def _prefill(self, clone: Self | None) -> None:  # noqa: B027
        """Compute the history, and share that with `clone`. Without a cache, each reply replays it."""

    def _release(self) -> None:  # noqa: B027
        """Free what the worker holds for this session."""
