"""The calls of a `Session`, written once over a history and a `Source` of tokens."""

import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime
from typing import Any, Self, TypeVar

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.errors import (
    ConfigError,
    InferenceError,
    InputError,
    UnsupportedFeatureError,
    reraised_as,
)
from infermux.contract.protocols import Content, Floats, LogitsProcessor, Streamer
from infermux.contract.results import Chunk, Feature, Message, Response, ToolCall
from infermux.contract.settings import Request, SessionOptions
from infermux.engine.delivery import Delivery
from infermux.engine.generation.loop import generate
from infermux.engine.guard import Guard
from infermux.engine.history.log import Log
from infermux.engine.history.messages import parse_message
from infermux.engine.history.raw import History, require_position
from infermux.engine.history.saved.conversion import restored_history, saved_history
from infermux.engine.history.saved.format import SavedSession, write_session
from infermux.engine.history.sizing import Sizer
from infermux.engine.history.text import hidden
from infermux.engine.planning import RandomState, plan_generation
from infermux.engine.services import Host
from infermux.engine.sources.source import Setup
from infermux.engine.sources.text import TextSource
from infermux.engine.streams import AsyncStream, Stream, read_all, read_in_background
from infermux.engine.worker.jobs import Job, Routine
from infermux.sampling.processors import parse_processors

T = TypeVar("T")


class BaseSession(ABC):
    """All of `infermux.Session`, for a runtime that supplies `stream_text` and `size_in_tokens`."""

    def __init__(self, engine: Host, options: SessionOptions) -> None:
        self.engine = engine
        self._services = services = engine.session_services
        self._limits = services.limits
        self._setup = Setup(options=options, started=datetime.now())
        self._random = RandomState() if options.seed is None else RandomState(seed=options.seed)
        self._tokenization = 0.0  # Milliseconds since the last reply.
        self._guard = Guard(services.worker)
        self._sizer().require_json_fit(options.tools, options.template_kwargs)
        self._source = (
            services.new_source(self._setup)
            if services.new_source
            else TextSource(engine.tokenizer, self.stream_text, self.prompt_size)
        )
        drops_oldest = options.on_overflow == "drop_oldest"
        self._log = Log(base=self._empty(is_chat=False), limits=self._limits, drops_oldest=drops_oldest)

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
        def added(log: Log) -> Log:
            self._sizer().require_fit([self._limits.require_text(text)])
            return log.adding([text]) if text else log

        self._edit(added)

    def add_tokens(self, ids: Iterable[int]) -> None:
        if Feature.TOKEN_IDS not in self.engine.info.features:
            raise hidden("add_tokens")
        self._edit(lambda log: log.adding([parsed]) if (parsed := self._limits.parse_ids(ids)) else log)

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
            given = [(m.role, m.content, m.tool_calls, m.tool_call_id, m.reasoning, m.name) for m in messages]
        if given:
            self._add([parse_message(self._limits, *fields) for fields in given])

    def rewind(self, length: int | None = None, *, messages: int | None = None) -> None:
        if (length is None) == (messages is None):
            raise InputError("rewind takes either a length in tokens or messages=, and not both.")
        self._edit(lambda log: log.holding(self._rewound(log, length, messages)))

    def prefill(self) -> None:
        self._guard.hold(lambda: self._source.prefill(self._fitting(), self._run, None))

    def clone(self, **options: Any) -> Self:
        changes = self._limits.parse_options(SessionOptions, options, "clone")
        return self._guard.hold(lambda: self._cloned(changes))

    def save(self, path: str | os.PathLike[str]) -> None:
        def saved() -> SavedSession:
            return SavedSession(
                model=self.engine.info.model,
                tokenizer=self._services.fingerprint(),
                options=attrs.asdict(
                    self._setup.options, filter=lambda _, value: value is not None, recurse=False
                ),
                seed=self._random.seed,
                draws=self._random.draws,
                started=self._setup.started,
                history=saved_history(self._log.history),
            )

        write_session(path, self._guard.hold(saved))

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        scored = self._limits.parse_ids(ids)
        return self._guard.hold(lambda: self._source.score(self._fitting(len(scored)), scored, self._run))

    def predict(self, **request: Any) -> Response:
        return self._generate(request, read_all, is_live=request.get("streamer") is not None)

    def stream(self, **request: Any) -> Stream:
        return self._generate(request, lambda delivery: Stream(delivery, self._guard))

    def astream(self, **request: Any) -> AsyncStream:
        return self._generate(request, lambda delivery: AsyncStream(delivery, self._guard))

    def predict_async(self, callback: Callable[[Chunk], object], **request: Any) -> Future[Response]:
        if not callable(callback):
            raise InputError(f"The callback must be a function of a chunk, not {callback!r:.80}.")
        return self._generate(request, lambda delivery: read_in_background(delivery, callback))

    def cancel(self) -> None:
        self._guard.cancel()

    def close(self) -> None:
        if not self._services.worker.is_inherited:
            self._guard.close()
            self._source.close()
            self._services.worker.wait_for_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _empty(self, *, is_chat: bool) -> History:
        return self._source.empty_history(self._setup, is_chat=is_chat)

    def _sizer(self) -> Sizer:
        def count(text: str) -> int:
            with reraised_as(InferenceError, "The backend failed to count tokens"):
                return self.size_in_tokens(text)

        return Sizer(self._limits, count)

    def _fitting(self, more: int = 0) -> History:
        """The history, if there is room for it and for `more` tokens."""
        history = self._log.history
        self._limits.require_room(history.length + more)
        return history

    def _delivered(self) -> History:
        delivery = self._guard.delivery
        if delivery is not None and (reply := delivery.reply):
            return delivery.plan.history.with_reply(reply)
        return self._log.history

    def _edit(self, change: Callable[[Log], Log]) -> None:
        def edit() -> None:
            started = time.perf_counter()
            self._log = change(self._log)
            self._tokenization += (time.perf_counter() - started) * 1000

        self._guard.hold(edit)

    def _add(self, messages: Sequence[Message]) -> None:
        def added(log: Log) -> Log:
            kept, is_cut = messages, False
            if log.drops_oldest:
                kept = self._sizer().newest_that_may_fit(messages)
                is_cut = len(kept) < len(messages)
            else:
                self._sizer().require_chat_fit(messages)
            if log.is_empty or (is_cut and log.history.messages):
                system = [message for message in log.history.messages if message.role == "system"]
                return log.holding(self._empty(is_chat=True)).adding([*system, *kept])
            return log.adding(kept)

        self._edit(added)

    def _cloned(self, changes: Mapping[str, Any]) -> Self:
        history = self._fitting()
        clone = type(self)(self.engine, attrs.evolve(self._setup.options, **changes))
        if changes.get("seed", self._random.seed) == self._random.seed:
            clone._random = self._random
        clone._setup = attrs.evolve(clone._setup, started=self._setup.started)
        clone._log = clone._log.fitted(clone._source.inherited(history, self._setup, clone._setup))
        self._source.prefill(history, self._run, clone._source)
        return clone

    def _rewound(self, log: Log, length: int | None, messages: int | None) -> History:
        if type(length) is int and not length:
            return self._empty(is_chat=False)
        if type(messages) is int and (start := log.first_messages(messages)):
            return start
        history = log.history
        if messages is not None:
            if history.length and not history.messages:
                raise InputError("A raw session has no messages. Rewind it by a length in tokens.")
            count = require_position(messages, "messages", len(history.messages))
            return history.first_messages(count) if count else self._empty(is_chat=False)
        if not (length := require_position(length, "tokens", history.length)):
            return self._empty(is_chat=False)
        return history.first_tokens(length) if length < history.length else history

    def _run(self, routine: Callable[[Job[T]], Routine]) -> T | None:
        job = Job(routine, self._services.worker.wake)
        self._guard.watch(job)
        self._services.worker.submit(job)
        return job.result()

    def _generate(self, request: dict[str, Any], read: Callable[[Delivery], T], *, is_live: bool = True) -> T:
        """Check the request, and hold the session until its reply has been read."""
        streamer, begun = request.pop("streamer", None), []
        if streamer is not None and not isinstance(streamer, Streamer):
            raise ConfigError(f"A streamer needs put(token_ids) and end(), and {streamer!r:.80} lacks one.")

        def begin_and_read() -> T:
            begun.append(self._begin(asked, processors, streamer, is_live=is_live))
            return read(begun[0])

        try:
            self._sizer().require_json_fit(request.get("tools"))
            processors = parse_processors(request.pop("logits_processors", None))
            if processors and Feature.LOGITS not in self.engine.info.features:
                raise hidden("logits_processors")
            asked = self._limits.parse_options(Request, request, "request")
            if streamer is not None and asked.get("num_responses", 1) > 1:
                raise UnsupportedFeatureError(
                    "A streamer follows one response. For several, use stream() and each chunk's index."
                )
            return self._guard.hold(begin_and_read, until_delivered=True)
        except BaseException:
            if streamer is not None and not begun:
                streamer.end()
            raise

    def _begin(
        self,
        asked: dict[str, Any],
        processors: Sequence[LogitsProcessor],
        streamer: Streamer | None,
        *,
        is_live: bool,
    ) -> Delivery:
        """The work starts with the first read."""
        started, services = time.perf_counter(), self._services
        plan = plan_generation(
            self._log.history, self._setup.options, self._random, asked, processors, services
        )
        routine = functools.partial(
            generate,
            start=functools.partial(self._source.start, plan=plan),
            steps_per_sync=services.steps_per_sync if is_live else None,
        )
        commit = functools.partial(self._commit, own_seed="seed" not in asked)
        delivery = Delivery(
            plan=plan,
            job=Job(routine, services.worker.wake),
            streamer=streamer,
            is_live=is_live,
            has_ids=Feature.TOKEN_IDS in self.engine.info.features,
            metrics_type=services.metrics_type,
            load_time=services.load_time,
            tokenization=self._tokenization + (time.perf_counter() - started) * 1000,
            submit=services.worker.submit,
            on_end=lambda ended: self._guard.finish(ended, lambda: commit(ended)),
        )
        self._guard.watch(delivery.job)
        self._guard.delivery = delivery
        return delivery

    def _commit(self, delivery: Delivery, *, own_seed: bool) -> None:
        if reply := delivery.reply:
            self._log, self._tokenization = self._log.holding(delivery.plan.history.with_reply(reply)), 0.0
            if own_seed:
                self._random = attrs.evolve(self._random, draws=delivery.plan.draws + delivery.draws)


def restore(session: BaseSession, saved: SavedSession) -> None:
    """Give a new session the state that another saved."""
    session._setup = attrs.evolve(session._setup, started=saved.started)
    session._random = RandomState(seed=saved.seed, draws=saved.draws)
    empty = session._empty(is_chat=bool(saved.history.messages))
    session._log = session._log.fitted(restored_history(empty, saved.history))
