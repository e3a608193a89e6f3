"""What the server keeps about one request, from its headers to the last byte of its reply."""

import asyncio
import collections
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import attrs
from starlette.requests import Request

from infermux.server.errors import busy

T = TypeVar("T")
SCOPE_KEY = "infermux.visit"
# A request that holds no more than this is never refused for what the others hold.
_SMALL_BYTES = 256 << 10


@attrs.define
class Workspace:
    """What all requests share before they reach a model."""

    max_held_bytes: int
    held_bytes: int = 0
    #: Parsing, decoding and tokenizing take many times their input's memory, so large inputs take turns.
    heavy_work: ThreadPoolExecutor = attrs.Factory(lambda: ThreadPoolExecutor(1, "infermux-input"))


@attrs.define
class Visit:
    _workspace: Workspace
    body: bytes = b""
    #: Unwound after the last byte of the response, or when the client leaves. Nothing in it may block.
    cleanup: ExitStack = attrs.Factory(ExitStack)
    #: For the log and the metrics: the served model's own name, and its tokens by kind.
    model: str = ""
    tokens: collections.Counter[str] = attrs.Factory(collections.Counter)
    _held_bytes: int = 0

    def hold(self, size: int) -> None:
        """Count memory that this request keeps until it ends. One that is alone always gets it."""
        shared, own = self._workspace, self._held_bytes
        if own + size > _SMALL_BYTES and shared.held_bytes > max(own, shared.max_held_bytes - size):
            raise busy(f"{shared.max_held_bytes:,} bytes of requests", "server_full")
        self._held_bytes += size
        shared.held_bytes += size

    async def in_turn(self, work: Callable[[], T]) -> T:
        """Do heavy work on the input, off the event loop."""
        return await asyncio.wrap_future(self._workspace.heavy_work.submit(work))

    def end(self) -> None:
        self._workspace.held_bytes -= self._held_bytes
        self.body = b""
        self.cleanup.close()


def visit_of(request: Request) -> Visit:
    visit: Visit = request.scope[SCOPE_KEY]
    return visit
