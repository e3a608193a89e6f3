"""What the two text routes share: their parameters, a session for each request, and the event stream."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Annotated, Any, Protocol

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, Field

from infermux.contract.protocols import AsyncChunkStream, Engine, Session
from infermux.contract.results import Candidate, Chunk, Response
from infermux.server.bodies import Body
from infermux.server.errors import as_api_error
from infermux.server.metrics import Metrics
from infermux.server.served import Named

Json = dict[str, Any]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_encode = json.JSONEncoder(separators=(",", ":")).encode


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class _SameNamed(Body):
    """Parameters that `Session.predict` takes as they are. From `top_k` on they are not OpenAI's."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Stops | None = None
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None


class GenerationBody(_SameNamed):
    model: str | None = None
    n: int = Field(1, ge=1, le=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None


class Exchange(Protocol):
    """One request of a route, and how that route writes a reply."""

    id_prefix: str
    #: The `object` of a whole reply, and of a streamed piece.
    objects: tuple[str, str]

    @property
    def body(self) -> GenerationBody: ...

    def session_options(self) -> Json: ...

    def fill(self, session: Session) -> Json:
        """Add the prompt, and give the route's own arguments of `predict`. It may be slow."""

    def choice(self, candidate: Candidate) -> Json: ...

    def pieces(self, chunk: Chunk) -> Iterable[Json]:
        """The streamed choices that a chunk gives."""


class Generator:
    """Answers exchanges `max_sessions` at a time and in order of arrival."""

    def __init__(self, max_sessions: int, metrics: Metrics) -> None:
        self._metrics = metrics
        self._places = asyncio.Semaphore(max_sessions)
        # Closing waits for the running step, and must not wait behind the `predict` that it ends.
        self._threads = ThreadPoolExecutor(2 * max_sessions, "infermux-request")

    async def answer(self, engine: Named[Engine], exchange: Exchange, cleanup: ExitStack) -> fastapi.Response:
        """`cleanup` must be unwound once the response has been sent or abandoned."""
        body, loop = exchange.body, asyncio.get_running_loop()
        session = await self._open_session(engine.model, exchange.session_options(), cleanup)
        shared = body.model_dump(include=set(_SameNamed.model_fields), exclude_none=True)

        def call(method: Callable[..., Any]) -> Any:
            return method(**shared, **exchange.fill(session), num_responses=body.n)

        head = {
            "id": f"{exchange.id_prefix}-{secrets.token_hex(12)}",
            "object": exchange.objects[body.stream],
            "created": int(time.time()),
            "model": engine.name,
        }
        if body.stream:
            stream = await loop.run_in_executor(self._threads, call, session.astream)
            # Until the first chunk, a failure can still have its own status.
            events = self._events(exchange, head, await anext(stream), stream)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")

        def reply() -> fastapi.Response:
            response: Response = call(session.predict)
            self._metrics.record_reply(response.metrics)
            choices = [{"index": i, **exchange.choice(c)} for i, c in enumerate(response.candidates)]
            return JSONResponse({**head, "choices": choices, "usage": _usage(response)})

        return await loop.run_in_executor(self._threads, reply)

    async def _open_session(self, engine: Engine, options: Json, cleanup: ExitStack) -> Session:
        with self._metrics.queue_time.time():
            await self._places.acquire()
        try:
            session = engine.create_session(**options)
        except BaseException:
            self._places.release()
            raise
        self._metrics.sessions.inc()

        def closed(_: object) -> None:
            self._metrics.sessions.dec()
            self._places.release()

        # Nothing is awaited, so a cancelled request cannot skip it.
        loop = asyncio.get_running_loop()
        cleanup.callback(lambda: loop.run_in_executor(self._threads, session.close).add_done_callback(closed))
        return session

    async def _events(
        self, exchange: Exchange, head: Json, chunk: Chunk, stream: AsyncChunkStream
    ) -> AsyncIterator[str]:
        wants_usage = exchange.body.stream_options.include_usage
        head = {**head, "usage": None} if wants_usage else head

        def events() -> Iterator[str]:
            return (_event({**head, "choices": [piece]}) for piece in exchange.pieces(chunk))

        try:
            while chunk.response is None:
                if text := "".join(events()):
                    yield text
                chunk = await anext(stream)
            self._metrics.record_reply(chunk.response.metrics)
            usage = _event({**head, "choices": [], "usage": _usage(chunk.response)}) if wants_usage else ""
            yield "".join(events()) + usage + "data: [DONE]\n\n"
        except Exception as error:
            yield _event(as_api_error(error).body)


def _event(content: Json) -> str:
    return f"data: {_encode(content)}\n\n"


def _usage(response: Response) -> Json:
    metrics = response.metrics
    return {
        "prompt_tokens": metrics.num_input_tokens,
        "completion_tokens": metrics.num_generated_tokens,
        "total_tokens": metrics.num_input_tokens + metrics.num_generated_tokens,
        "prompt_tokens_details": {"cached_tokens": metrics.num_cached_tokens},
    }
