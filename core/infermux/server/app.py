"""The application: its routes, behind the gate."""

import functools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from infermux.server.access import LOCAL_ORIGIN
from infermux.server.bodies import read_json
from infermux.server.errors import ApiError, as_api_error
from infermux.server.events import Json
from infermux.server.gate import Gate
from infermux.server.metrics import Metrics
from infermux.server.page import add_page_routes
from infermux.server.pipelines import InTurns
from infermux.server.pool import Slot
from infermux.server.recipes import CHAT
from infermux.server.routes import chat, completions, images, messages, responses, speech, transcriptions
from infermux.server.routes.chat_body import ChatBody
from infermux.server.routes.embeddings import EmbeddingsBody, EncoderBody, RerankBody
from infermux.server.routes.messages_body import MessagesBody
from infermux.server.routes.responses_body import ResponsesBody
from infermux.server.routes.responses_store import Store
from infermux.server.served import Served
from infermux.server.settings import ServerSettings
from infermux.server.text.generator import Generator, Sessions
from infermux.server.text.parameters import TextBody
from infermux.server.visit import visit_of

B = TypeVar("B", bound=TextBody)


def create_app(served: Served, settings: ServerSettings, store: Store | None = None) -> FastAPI:
    app = guarded_app(settings, metrics := Metrics())
    for slot in served.slots:
        metrics.watch(slot)
    store = store or Store(settings.max_stored_bytes)
    _add_text_routes(app, served, Sessions(settings.max_sessions, metrics), store)
    _add_pipeline_routes(app, served)
    _add_encoder_routes(app, served, settings, metrics)
    _add_status_routes(app, served, metrics)
    add_page_routes(app)
    return app


def guarded_app(settings: ServerSettings, metrics: Metrics) -> FastAPI:
    """Still without routes."""
    # Without the documentation pages, which load scripts from the web.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_exception_handler(HTTPException, _respond_to_error)
    app.add_middleware(Gate, settings=settings, metrics=metrics)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origin,
        allow_origin_regex=LOCAL_ORIGIN,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
    )
    return app


def _add_text_routes(app: FastAPI, served: Served, sessions: Sessions, store: Store) -> None:
    def add(path: str, kind: type[B], answer: Callable[[B, Generator], Awaitable[Response]]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            body = await read_json(visit := visit_of(request), kind)
            slot, engine = await served.use(visit, CHAT, body.model)
            return await answer(body, Generator(visit, engine, sessions, slot.recipe.session_defaults))

    add("/v1/chat/completions", ChatBody, chat.answer)
    add("/v1/completions", completions.CompletionBody, completions.answer)
    add("/v1/responses", ResponsesBody, functools.partial(responses.answer, store=store))
    add("/v1/messages", MessagesBody, messages.answer)
    add("/v1/messages/count_tokens", MessagesBody, messages.count_tokens)

    @app.get("/v1/responses/{id}")
    async def stored_response(id: str) -> Response:
        return await responses.retrieve(store, id)

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Json:
        return await responses.delete(store, id)


def _add_pipeline_routes(app: FastAPI, served: Served) -> None:
    def add(path: str, kind: str, read: Callable[[Request], Awaitable[Any]]) -> None:
        """What `read` gives has `model`, and `answer(InTurns)`."""

        @app.post(path)
        async def route(request: Request) -> Response:
            body, visit = await read(request), visit_of(request)
            slot, model = await served.use(visit, kind, body.model)
            response: Response = await body.answer(InTurns(visit, slot.thread, model))
            return response

    add("/v1/audio/transcriptions", "transcriber", transcriptions.read_form)
    add("/v1/audio/speech", "speaker", lambda request: read_json(visit_of(request), speech.SpeechBody))
    add("/v1/images/generations", "painter", lambda request: read_json(visit_of(request), images.ImagesBody))


def _add_encoder_routes(app: FastAPI, served: Served, settings: ServerSettings, metrics: Metrics) -> None:
    # Every admitted request waits in a thread of its own, so that their texts can share batches.
    threads = ThreadPoolExecutor(settings.max_sessions + settings.max_queue, "infermux-texts")

    def add(path: str, kind: str, parameters: type[EncoderBody]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            body = await read_json(visit := visit_of(request), parameters)
            body.truncate = settings.truncate if body.truncate is None else body.truncate
            slot, model = await served.use(visit, kind, body.model)
            visit.hold(body.reply_bytes(model))
            work = functools.partial(body.answer, name=slot.name)
            response, tokens = await InTurns(visit, threads, model).run(work)
            metrics.record_tokens(visit, prompt=tokens)
            return response

    add("/v1/embeddings", "embedder", EmbeddingsBody)
    add("/v1/rerank", "reranker", RerankBody)


def _add_status_routes(app: FastAPI, served: Served, metrics: Metrics) -> None:
    started = int(time.time())

    def described(slot: Slot) -> Json:
        entry = {"id": slot.name, "object": "model", "created": started, "owned_by": "infermux"}
        return entry | {"kind": slot.recipe.kind, "aliases": slot.aliases, "loaded": slot.model is not None}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return described(served.named(name))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [described(slot) for slot in served.slots]}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def _respond_to_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        routes = (
            route for route in request.app.routes if isinstance(route, Route) and route.include_in_schema
        )
        known = ", ".join(f"{min(route.methods or [''])} {route.path_format}" for route in routes)
        message = f"There is no route {request.method:.10} {path:.200}. The routes are: {known}."
        error = ApiError(error.status_code, message, code="unknown_route", headers=error.headers)
    return as_api_error(error).response(path)
