"""The `Session` of a `DecoderEngine`."""

import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar

import attrs

from infermux.contract.errors import CancelledError, ConfigError, InputError, UnsupportedFeatureError
from infermux.contract.protocols import Floats, Streamer
from infermux.contract.results import Chunk, Message, Response
from infermux.contract.settings import Request, SessionOptions
from infermux.engine import scoring
from infermux.engine.caches import Slot
from infermux.engine.chat import ChatHistory
from infermux.engine.delivery import Delivery
from infermux.engine.generation import generate
from infermux.engine.guard import Guard
from infermux.engine.history import History, RawHistory, require_position
from infermux.engine.jobs import End, Job, Steps
from infermux.engine.planning import RandomState, plan_generation
from infermux.engine.streams import AsyncStream, Stream, read_all, read_in_background
from infermux.text.template import ChatTemplate

if TYPE_CHECKING:
    from infermux.engine.engine import DecoderEngine

T = TypeVar("T")
_MIXED = "A session is raw or a chat, and this one is {}. Use another session, or rewind(0)."


class DecoderSession:
    """See `infermux.Session`. The history lives here; the worker makes the cache follow it when needed."""

    def __init__(self, engine: "DecoderEngine", options: SessionOptions, now: datetime) -> None:
        self._engine = engine
        self._limits = engine.limits
        self._worker = engine.worker
        self._caches = engine.worker.scheduler.caches
        self._options = options
        self._now = now
        self._random = RandomState() if options.seed is None else RandomState(seed=options.seed)
        assets = engine.assets
        self._empty = RawHistory(
            tokenizer=assets.tokenizer, bos_id=assets.tokenizer.bos_id if assets.adds_bos else None
        )
        self._history: History = self._empty
        self._tokenization = 0.0  # Milliseconds since the last reply.
        self._guard = Guard(self._worker)
        self._slot = Slot()
        release = functools.partial(self._caches.release, self._slot)
        self._free_cache = weakref.finalize(self, self._worker.post, release)
        if options.chat_template:
            self._template()  # A wrong one is refused at once.

    @property
    def token_ids(self) -> list[int]:
        return list(self._delivered().ids)

    @property
    def messages(self) -> list[Message]:
        return self._delivered().messages

    def add_query_chunk(self, text: str) -> None:
        with self._editing():
            history = self._raw()
            if self._limits.require_text(text):
                self._keep(history.with_text(text))

    def add_tokens(self, ids: Iterable[int]) -> None:
        with self._editing():
            history = self._raw()
            if parsed := self._limits.parse_ids(ids):
                self._keep(history.with_tokens(parsed))

    def add_message(self, role: str, content: str | Sequence[str]) -> None:
        if not (isinstance(role, str) and role.isidentifier() and role.islower()):
            raise InputError(f"{role!r:.80} is not a role. Use 'system', 'user' or 'assistant'.")
        parts = content if isinstance(content, list | tuple) else [content]
        text = self._limits.require_text("".join(map(self._limits.require_text, parts)))
        with self._editing():
            self._keep(self._chat().with_message(Message(role=role, content=text)))

    def rewind(self, length: int | None = None, *, messages: int | None = None) -> None:
        if (length is None) == (messages is None):
            raise InputError("rewind takes either a length in tokens or messages=, and not both.")
        with self._editing():
            history = self._history
            if messages is not None:
                if not isinstance(history, ChatHistory) and history.ids:
                    raise InputError("A raw session has no messages. Rewind it by a length in tokens.")
                count = require_position(messages, "messages", len(history.messages))
                self._history = self._chat().first_messages(count) if count else self._empty
            elif not (length := require_position(length, "tokens", len(history.ids))):
                self._history = self._empty
            elif length < len(history.ids):
                self._history = history.first_tokens(length)

    def size_in_tokens(self, text: str) -> int:
        return len(self._engine.tokenizer.encode(text))

    def prefill(self) -> None:
        with self._guard.held():
            self._prefill()

    def clone(self, **options: Any) -> "DecoderSession":
        changes = self._limits.parse_options(SessionOptions, options, "clone")
        with self._guard.held():
            clone = DecoderSession(self._engine, attrs.evolve(self._options, **changes), self._now)
            if changes.get("seed", self._random.seed) == self._random.seed:
                clone._random = self._random
            history = self._history
            if isinstance(history, ChatHistory) and changes.keys() & {"chat_template", "template_kwargs"}:
                history = history.with_template(clone._template())
            clone._keep(history)
            self._prefill(copy=clone._slot)
            return clone

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        scored = self._limits.parse_ids(ids)
        with self._guard.held():
            self._limits.require_room(len(self._history.ids) + len(scored))
            if len(scored) > scoring.MAX_SCORED_IDS:
                raise InputError(
                    f"next_logprobs takes up to {scoring.MAX_SCORED_IDS} ids, not {len(scored)}. "
                    "Score a part, add it with add_tokens, and go on."
                )
            steps = functools.partial(
                scoring.score,
                history=self._history.ids,
                ids=scored,
                slot=self._slot,
                rows=self._engine.rows_a_step,
                width=self._limits.vocab_size,
            )
            logprobs: Floats | None = self._run(steps)
            if logprobs is None:
                raise CancelledError("next_logprobs was cancelled.")
            return logprobs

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
            self._free_cache()
            self._worker.wait_for_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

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
            plan=plan,
            caches=self._caches,
            slot=self._slot,
            steps_per_sync=self._engine.steps_per_sync if is_live else None,
        )
        delivery = Delivery(
            plan=plan,
            job=Job(steps, self._worker.wake),
            streamer=streamer,
            is_live=is_live,
            load_time=self._engine.load_time,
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

    def _prefill(self, copy: Slot | None = None) -> None:
        ids = self._history.ids
        self._run(
            functools.partial(scoring.prefill, ids=ids, caches=self._caches, slot=self._slot, copy=copy)
        )

    def _run(self, steps: Callable[[Job[T]], Steps]) -> T | None:
        job = Job(steps, self._worker.wake)
        self._guard.watch(job)
        try:
            self._worker.submit(job)
            result = job.take()
        finally:
            job.cancel()
        if not isinstance(result, End):
            return result
        if result.error is not None:
            raise result.error
        return None

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._guard.held():
            started = time.perf_counter()
            yield
            self._tokenization += (time.perf_counter() - started) * 1000

    def _keep(self, history: History) -> None:
        if self._options.on_overflow == "drop_oldest":
            history = history.shortened_to(self._limits.max_num_tokens)
        self._limits.require_room(len(history.ids))
        self._limits.require_ids(history.ids)
        self._history = history

    def _raw(self) -> RawHistory:
        if not isinstance(self._history, RawHistory):
            raise InputError(_MIXED.format("a chat"))
        return self._history

    def _chat(self) -> ChatHistory:
        history = self._history
        if isinstance(history, ChatHistory):
            return history
        if history.ids:
            raise InputError(_MIXED.format("raw"))
        return ChatHistory(tokenizer=history.tokenizer, bos_id=history.bos_id, template=self._template())

    def _template(self) -> ChatTemplate:
        assets = self._engine.assets
        source = self._options.chat_template or assets.chat_template
        if source is None:
            raise UnsupportedFeatureError(
                f"{self._engine.info.model} has no chat template. Set chat_template, or give it raw text "
                "with add_query_chunk (infermux run --raw)."
            )
        variables = {**assets.template_variables, **(self._options.template_kwargs or {})}
        return ChatTemplate(source, variables, self._now)
