"""Answers a `TextRequest`, in a session of its own."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

import attrs

from infermux.contract.protocols import Engine, Session
from infermux.contract.results import Chunk, Response, TokenLogprob
from infermux.server.events import begun
from infermux.server.metrics import Metrics
from infermux.server.text import bounds, prompts, scoring
from infermux.server.text.request import TextRequest
from infermux.server.visit import Visit

T = TypeVar("T")
# A longer prompt is tokenized in turn with other heavy work.
_LIGHT_CHARACTERS = 64 << 10


class Sessions:
    """Lets `max_sessions` be open at a time over all models, in order of arrival."""

    def __init__(self, max_sessions: int, metrics: Metrics) -> None:
        self.metrics = metrics
        self.limit = max_sessions
        self._places = asyncio.Semaphore(max_sessions)
        # Closing waits for the running step, and must not wait behind the `predict` that it ends.
        self._threads = ThreadPoolExecutor(2 * max_sessions, "infermux-request")

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def open(self, create: Callable[[], Session], cleanup: ExitStack) -> Session:
        def closed(_: object) -> None:
            self.metrics.sessions.dec()
            self._places.release()

        def close_when_open() -> None:
            if opening.exception() is None:
                opening.result().close()

        with self.metrics.queue_time.time():
            await self._places.acquire()
        self.metrics.sessions.inc()
        opening = self._threads.submit(create)
        # Nothing is awaited, so a cancelled request cannot skip it.
        cleanup.callback(lambda: self.run(close_when_open).add_done_callback(closed))
        return await asyncio.shield(asyncio.wrap_future(opening))


@attrs.frozen
class Streamed:
    prompt_tokens: int
    chunks: AsyncIterator[Chunk]


@attrs.frozen
class Generator:
    """One visit's use of one engine."""

    visit: Visit
    engine: Engine
    sessions: Sessions
    session_defaults: Mapping[str, Any]

    async def reply(self, request: TextRequest) -> Response:
        async with self._prompted(request) as session:
            response = await self.sessions.run(lambda: session.predict(**self._options(request)))
        self._record(response)
        return response

    async def stream(self, request: TextRequest) -> Streamed:
        """It returns once the first chunk is there."""
        prompt_tokens = 0

        async def chunks() -> AsyncIterator[Chunk]:
            nonlocal prompt_tokens
            async with self._prompted(request) as session:
                prompt_tokens = len(session.token_ids or ())
                async for chunk in await self.sessions.run(lambda: session.astream(**self._options(request))):
                    if chunk.response is not None:
                        self._record(chunk.response)
                    yield chunk

        started = await begun(chunks())
        return Streamed(prompt_tokens, started)

    async def prompt_ids(self, request: TextRequest) -> list[int]:
        async with self._prompted(request) as session:
            return scoring.ids_of(session)

    async def score(self, ids: list[int], alternatives: int) -> list[TokenLogprob]:
        """Of each token but the first."""
        async with self._prompted(TextRequest()) as session:
            width = self.engine.tokenizer.vocab_size
            return await self.sessions.run(lambda: scoring.score(session, ids, alternatives, width))

    @asynccontextmanager
    async def _prompted(self, request: TextRequest) -> AsyncIterator[Session]:
        visit = self.visit
        characters = await self.sessions.run(lambda: bounds.require_few_characters(self.engine, request))
        is_heavy = characters > _LIGHT_CHARACTERS
        on_overflow = "drop_oldest" if request.drops_oldest else self.session_defaults.get("on_overflow")
        may_overflow = on_overflow == "drop_oldest"
        if is_heavy:
            await visit.in_turn(lambda: bounds.require_few_tokens(self.engine, request, may_overflow))
        variables = {**self.session_defaults.get("template_kwargs", {}), **request.template_kwargs}
        options = {
            "tools": request.tools or None,
            "template_kwargs": variables or None,
            "on_overflow": on_overflow,
            "thinking": request.options.get("thinking"),  # It changes the prompt, and so its count.
        }
        # The visit's end also unwinds it, since nothing ends a stream that its client has left.
        with visit.cleanup.enter_context(ExitStack()) as cleanup:
            session = await self.sessions.open(
                functools.partial(self.engine.create_session, **options), cleanup
            )
            pictures = {}
            if any(turn.images for turn in request.turns):
                pictures = await visit.in_turn(lambda: prompts.read_pictures(session, request))
                visit.hold(sum(picture.pixels.nbytes for picture in pictures.values()))
            run = visit.in_turn if is_heavy else self.sessions.run
            await run(lambda: prompts.add_prompt(session, request, pictures))
            yield session

    def _options(self, request: TextRequest) -> dict[str, Any]:
        options = {name: value for name, value in request.options.items() if value is not None}
        if "logprobs" in options:
            choices = options.get("num_responses", 1) * request.siblings
            room = bounds.MAX_LOGPROBS // ((options["logprobs"] + 1) * choices)
            options["max_new_tokens"] = min(options.get("max_new_tokens", room), room)
        return options

    def _record(self, response: Response) -> None:
        metrics, counts = self.sessions.metrics, response.metrics
        metrics.record_times(self.visit, counts)
        metrics.record_tokens(
            self.visit,
            prompt=counts.num_input_tokens,
            cached=counts.num_cached_tokens,
            generated=counts.num_generated_tokens,
        )
