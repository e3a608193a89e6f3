"""One server process: its socket, and uvicorn until a signal."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from infermux.contract.errors import ConfigError
from infermux.server.settings import ServerSettings


def listen(settings: ServerSettings) -> socket.socket:
    """Call it before loading a model, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {settings.host!r}, port {settings.port}: {error}. Set --host or --port."
        ) from None
    # Connections inherit it. Without it a token could wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a client that stalls between requests: in sending its headers, or in reading a reply's end."""

    patience: float
    _watch: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._watch.cancel()
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        def check() -> None:
            if self.cycle is not answered:
                return
            if self.transport.get_write_buffer_size() < unsent:
                self._await_request()
            else:
                self.transport.abort()

        answered, unsent = self.cycle, self.transport.get_write_buffer_size()
        self._watch = self.loop.call_later(self.patience, check)


def run(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> None:
    """On SIGTERM or Ctrl-C it stops accepting, lets admitted requests end, and raises the signal again."""

    class Connection(_Connection):
        patience = settings.client_timeout

    config = uvicorn.Config(
        app,
        http=Connection,
        log_level="warning",
        access_log=False,
        ws="none",
        # Its default of 5 s is also when httpx stops reusing a connection, so a request could meet the close.
        timeout_keep_alive=settings.client_timeout,  # type: ignore[arg-type]  # A float works too.
        timeout_graceful_shutdown=settings.shutdown_timeout,
    )
    uvicorn.Server(config).run([listener])
