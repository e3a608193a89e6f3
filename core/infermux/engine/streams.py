"""The ways to read a generation: all at once, by iterator, by async iterator, and by callback."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from infermux.contract.results import Chunk, Response
from infermux.engine.delivery import Delivery
from infermux.engine.guard import Guard


def read_all(delivery: Delivery, callback: Callable[[Chunk], object] | None = None) -> Response:
    try:
        while True:
            chunk = delivery.poll(block=True)
            assert chunk is not None
            if callback is not None:
                callback(chunk)
            if chunk.response is not None:
                return chunk.response
    finally:
        delivery.end()


def read_in_background(delivery: Delivery, callback: Callable[[Chunk], object]) -> Future[Response]:
    future: Future[Response] = Future()
    future.set_running_or_notify_cancel()

    def read() -> None:
        try:
            future.set_result(read_all(delivery, callback))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=read, name="infermux-callback", daemon=True).start()
    return future


class _Stream:
    def __init__(self, delivery: Delivery, guard: Guard) -> None:
        self._delivery = delivery
        self._guard = guard
        self._exhausted = False
        guard.park(delivery)

    def close(self) -> None:
        self._exhausted = True
        self._guard.abandon(self._delivery)

    def __del__(self) -> None:
        if hasattr(self, "_guard") and not self._delivery.ended:
            self.close()

    def _handed_out(self, chunk: Chunk) -> Chunk:
        self._exhausted |= self._delivery.ended
        self._guard.park(self._delivery)
        return chunk

    def _give_up(self, ticket: object) -> None:
        self._guard.give_up(ticket)
        self._exhausted |= self._delivery.ended


class Stream(_Stream):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._exhausted:
            raise StopIteration
        ticket = object()
        try:
            self._guard.resume(self._delivery, ticket)
            chunk = self._delivery.poll(block=True)
            assert chunk is not None
            return self._handed_out(chunk)
        except BaseException:
            self._give_up(ticket)
            raise


class AsyncStream(_Stream):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._exhausted:
            raise StopAsyncIteration
        ticket = object()
        try:
            self._guard.resume(self._delivery, ticket)
            while (chunk := self._delivery.poll(block=False)) is None:
                await self._delivery.job.wait()
            return self._handed_out(chunk)
        except BaseException:  # The task was cancelled, or the generation failed.
            self._give_up(ticket)
            raise

    async def aclose(self) -> None:
        self.close()
