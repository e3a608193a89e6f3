"""Runs a request's work on a model that is no engine: one request at a time, off the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

import attrs

from infermux.contract.errors import CancelledError
from infermux.server.events import begun
from infermux.server.visit import Visit

T = TypeVar("T")
#: Takes any arguments, so that it can be a pipeline's callback, and raises once the client has left.
Checkpoint = Callable[..., None]


@attrs.define
class InTurns:
    _visit: Visit
    #: A slot's own thread, or several for a model that batches its callers' work itself.
    _threads: Executor
    _model: Any
    _abandoned: threading.Event = attrs.field(init=False, factory=threading.Event)

    async def run(self, work: Callable[[Any, Checkpoint], T]) -> T:
        return await self._start(lambda: work(self._model, self._checkpoint))

    async def stream(self, work: Callable[[Any, Callable[[T | None], None]], None]) -> AsyncIterator[T]:
        """What `work` hands to its callback. That is also a checkpoint, and only that when given `None`."""
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[T | None]()

        def emit(piece: T | None) -> None:
            self._checkpoint()
            if piece is not None:
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        async def emitted() -> AsyncIterator[T]:
            while (piece := await pieces.get()) is not None:
                yield piece
            await ended

        ended = self._start(lambda: work(self._model, emit))
        ended.add_done_callback(lambda _: pieces.put_nowait(None))
        return await begun(emitted())

    def _start(self, work: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.wrap_future(self._threads.submit(work))
        self._visit.cleanup.callback(self._abandoned.set)
        self._visit.cleanup.callback(future.cancel)
        return future

    def _checkpoint(self, *_: object) -> None:
        if self._abandoned.is_set():
            raise CancelledError("The client has left.")
