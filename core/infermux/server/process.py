"""One server process: its socket, and uvicorn until a signal."""

import socket

import uvicorn
from starlette.types import ASGIApp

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


def run(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> None:
    """On SIGTERM or Ctrl-C it stops accepting, lets admitted requests end, and raises the signal again."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=settings.shutdown_timeout,
    )
    uvicorn.Server(config).run([listener])
