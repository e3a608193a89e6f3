"""What every request passes: the access checks, the limits, and the watch for a client that has left."""

import asyncio
import io
import time
import traceback
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infermux.server.access import require_access
from infermux.server.errors import ApiError, as_api_error, busy
from infermux.server.log import log
from infermux.server.metrics import Metrics
from infermux.server.page import is_own_traffic
from infermux.server.settings import ServerSettings
from infermux.server.visit import SCOPE_KEY, Visit, Workspace

# As nginx logs a client that left before its reply ended.
_CLIENT_LEFT = 499


class Gate:
    """ASGI middleware. A route is cancelled when its client leaves, whether or not it streams."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._workspace = Workspace(settings.max_held_bytes)
        self._admitted = 0
        metrics.admitted.set_function(lambda: self._admitted)
        metrics.held_bytes.set_function(lambda: self._workspace.held_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, reply = time.perf_counter(), _Reply(send, self._settings.client_timeout)
        path = get_route_path(scope)
        visit = scope[SCOPE_KEY] = Visit(self._workspace)
        try:
            require_access(self._settings, path, Headers(scope=scope))
            if scope["method"] == "POST":
                self._admit(visit)
                visit.body = await self._read_body(Request(scope, receive), visit)
                await self._run(scope, visit.body, receive, reply.send)
            else:
                await self._app(scope, receive, reply.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if reply.status is not None:
                raise
            with suppress(ClientDisconnect):
                await as_api_error(error).response(path)(scope, receive, reply.send)
            _forget_frames(error)
        finally:
            visit.end()
            status = reply.status if reply.status and reply.is_complete else _CLIENT_LEFT
            self._record(scope, visit, status, time.perf_counter() - started)

    def _admit(self, visit: Visit) -> None:
        def leave() -> None:
            self._admitted -= 1

        if self._admitted >= (limit := self._settings.max_sessions + self._settings.max_queue):
            raise busy(f"{limit} requests", "queue_full")
        self._admitted += 1
        visit.cleanup.callback(leave)

    async def _read_body(self, request: Request, visit: Visit) -> bytes:
        limit, seconds = self._settings.max_body_bytes, self._settings.client_timeout
        body, declared = io.BytesIO(), int(request.headers.get("content-length", 0))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                pieces = request.stream()
                while max(declared, body.tell()) <= limit:
                    if not (piece := await anext(pieces, b"")):
                        return body.getvalue()
                    visit.hold(len(piece))
                    body.write(piece)
                raise ApiError(413, f"The body is over the limit of {limit:,} bytes.", code="body_too_large")
        raise ApiError(408, f"The body did not arrive in {seconds:g} seconds.")

    def _record(self, scope: Scope, visit: Visit, status: int, seconds: float) -> None:
        """The route's pattern stands for the path, so that nothing which a client wrote is kept."""
        route = getattr(scope.get("route"), "path", "none")
        self._metrics.record_request(route, visit.model, status, seconds)
        if status == 200 and is_own_traffic(route):
            return
        fields = {"status": status, "seconds": f"{seconds:.3f}"}
        fields |= {"model": visit.model} if visit.model else {}
        fields |= {f"{kind}_tokens": count for kind, count in visit.tokens.items()}
        log.info("%.10s %s %s", scope["method"], route, " ".join(f"{k}={v}" for k, v in fields.items()))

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


def _forget_frames(error: BaseException | None) -> None:
    """A traceback through futures is a cycle, which would keep a refused body until the next collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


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
