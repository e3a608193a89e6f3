"""The application: its routes, behind the gate."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated, Any

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from infermux.server import images, speech, transcriptions
from infermux.server.access import LOCAL_ORIGIN
from infermux.server.bodies import read_json
from infermux.server.chat import Chat
from infermux.server.chat_body import ChatBody
from infermux.server.completions import Completion, CompletionBody
from infermux.server.errors import ApiError, respond_to_error
from infermux.server.gate import Gate
from infermux.server.generating import Generator
from infermux.server.metrics import Metrics
from infermux.server.served import Served, require_model
from infermux.server.settings import ServerSettings


async def _cleanup() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


#: Unwound after the last byte of the response, or when the client leaves.
_Cleanup = Annotated[ExitStack, Depends(_cleanup)]


def create_app(served: Served, settings: ServerSettings) -> FastAPI:
    # Without the documentation pages, which load scripts from the web.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics, started = Metrics(), int(time.time())
    generator = Generator(settings.max_sessions, metrics)
    app.add_exception_handler(HTTPException, respond_to_error)
    app.add_middleware(Gate, settings=settings, metrics=metrics)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origin,
        allow_origin_regex=LOCAL_ORIGIN,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )

    @app.post("/v1/chat/completions")
    async def chat(request: Request, cleanup: _Cleanup) -> Response:
        body = await read_json(request, ChatBody)
        engine = require_model(served.engine, body.model, "--model")
        return await generator.answer(engine, Chat(body, engine.model.tokenizer), cleanup)

    @app.post("/v1/completions")
    async def complete(request: Request, cleanup: _Cleanup) -> Response:
        body = await read_json(request, CompletionBody)
        engine = require_model(served.engine, body.model, "--model")
        return await generator.answer(engine, Completion(body, engine.model.tokenizer), cleanup)

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        body = await transcriptions.read_form(request)
        return await require_model(served.transcriber, body.model, "--transcriber").run(body.answer)

    @app.post("/v1/audio/speech")
    async def speak(request: Request) -> Response:
        body = await read_json(request, speech.SpeechBody)
        return await require_model(served.speaker, body.model, "--speaker").run(body.answer)

    @app.post("/v1/images/generations")
    async def paint(request: Request) -> Response:
        body = await read_json(request, images.ImagesBody)
        return await require_model(served.painter, body.model, "--painter").run(body.answer)

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name not in served.names:
            raise ApiError(404, f"The model {name!r:.200} is not served.", code="model_not_found")
        return {"id": name, "object": "model", "created": started, "owned_by": "infermux"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in served.names]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app
