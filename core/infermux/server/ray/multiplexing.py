"""Sends each request to a replica that has its model.

Ray picks the replica by a header, but clients name the model in the body, so a router reads it first.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs
from fastapi import FastAPI, Request, Response
from ray import serve
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Message, Scope

from infermux.server.app import guarded_app
from infermux.server.bodies import Echoed, read_json
from infermux.server.errors import ApiError
from infermux.server.metrics import Metrics
from infermux.server.settings import ServerSettings
from infermux.server.visit import visit_of

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")


class _Named(Echoed):
    model: str = ""


def router(replicas: Any, names: Mapping[str, str], settings: ServerSettings) -> FastAPI:
    """`names` has each model's name, by that and by its aliases."""
    app = guarded_app(settings, Metrics())

    @app.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "DELETE"])
    async def forward(request: Request) -> Response:
        visit, scope = visit_of(request), {key: request.scope[key] for key in _SCOPE_KEYS}
        model = names.get(await _asked_model(request), "")
        messages = replicas.options(multiplexed_model_id=model, stream=True).answer.remote(scope, visit.body)
        visit.cleanup.callback(messages.cancel)
        start = await anext(messages)
        response = StreamingResponse(
            (message.get("body", b"") async for message in messages), start["status"]
        )
        response.raw_headers = start["headers"]
        return response

    return app


async def _asked_model(request: Request) -> str:
    with suppress(ApiError, HTTPException):  # A replica says what is wrong.
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return (await read_json(visit_of(request), _Named)).model
        async with request.form(max_files=1, max_fields=64) as form:
            return str(form.get("model", ""))
    return ""


@attrs.define(slots=False)
class _Lease:
    """Ray ends it when the replica has too many models. The model still finishes its replies."""

    _loop: asyncio.AbstractEventLoop
    _on_end: Callable[[], None]

    def __del__(self) -> None:
        with suppress(RuntimeError):  # The replica is ending.
            self._loop.call_soon_threadsafe(self._on_end)


def replica(load: Callable[[], FastAPI], most_models: int) -> type:
    class Replica:
        def __init__(self, *_: object) -> None:
            self._app = load()

        @serve.multiplexed(max_num_models_per_replica=most_models)  # type: ignore[untyped-decorator]
        async def lease(self, name: str) -> _Lease:
            return _Lease(asyncio.get_running_loop(), lambda: self._app.state.served.retire(name))

        async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
            """The application's reply, as its ASGI messages."""
            if name := serve.get_multiplexed_model_id():
                await self.lease(name)
            inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
            inbox.put_nowait({"type": "http.request", "body": body})
            running = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
            running.add_done_callback(lambda _: outbox.put_nowait(None))
            try:
                while (message := await outbox.get()) is not None:
                    yield message
                await running
            finally:
                running.cancel()

    return Replica
