"""What every request passes: the access checks, the limits, and the watch for a client that has left."""

import asyncio
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infermux.server.access import require_access
from infermux.server.errors import ApiError, as_api_error
from infermux.server.metrics import Metrics
from infermux.server.settings import ServerSettings

# As nginx logs a client that left before its reply ended.
_CLIENT_LEFT = 499


class Gate:
    """ASGI middleware. A route is cancelled when its client leaves, whether or not it streams."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._admitted = 0
        metrics.admitted.set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, reply = time.perf_counter(), _Reply(send, self._settings.client_timeout)
        try:
            require_access(self._settings, get_route_path(scope), Headers(scope=scope))
            if scope["method"] == "POST":
                await self._admit(scope, receive, reply.send)
            else:
                await self._app(scope, receive, reply.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if reply.status is not None:
                raise
            await as_api_error(error).response()(scope, receive, reply.send)
        finally:
            status = reply.status if reply.status and reply.is_complete else _CLIENT_LEFT
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.record_request(route, status, time.perf_counter() - started)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = self._settings.max_sessions + self._settings.max_queue
        if self._admitted >= limit:
            message = f"The server holds its limit of {limit} requests. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._admitted += 1
        try:
            await self._run(scope, await self._read_body(Request(scope, receive)), receive, send)
        finally:
            self._admitted -= 1

    async def _read_body(self, request: Request) -> bytes:
        limit, seconds = self._settings.max_body_bytes, self._settings.client_timeout
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                pieces = request.stream()
                while max(declared, len(body)) <= limit:
                    if not (piece := await anext(pieces, b"")):
                        return bytes(body)
                    body += piece
                raise ApiError(413, f"The body is over the limit of {limit:,} bytes.", code="body_too_large")
        raise ApiError(408, f"The body did not arrive in {seconds:g} seconds.")

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        # After the body, the only message is the disconnect.
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: route.cancel())
        try:
            await asyncio.wait([route])
        finally:
            left.cancel()
            route.cancel()
        if not route.cancelled():
            route.result()


class _Reply:
    """Follows what is sent, and gives up on a client that has stopped reading."""

    def __init__(self, send: Send, timeout: float) -> None:
        self._send = send
        self._timeout = timeout
        self.status: int | None = None
        self.is_complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.is_complete = not message.get("more_body")
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None
