"""Which models are in memory: each comes when it is asked for, and goes only while nothing uses it."""

import asyncio
import ctypes
import gc
import math
import sys
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import attrs

from infermux.contract.errors import ClosedError, InfermuxError
from infermux.server.errors import ApiError
from infermux.server.log import log
from infermux.server.recipes import Recipe


@attrs.define(eq=False, kw_only=True)
class Slot:
    """One served model, loaded or not."""

    name: str
    aliases: tuple[str, ...] = ()
    recipe: Recipe
    model: Any = None
    #: The estimate of its bytes, once its files are here.
    size: int | None = None
    loads: int = 0
    #: A model that is no engine does one request's work at a time, here.
    thread: ThreadPoolExecutor = attrs.Factory(lambda: ThreadPoolExecutor(1, "infermux-pipeline"))
    #: A ticket for each request that has the model, and for each that waits for it.
    users: set[object] = attrs.Factory(set)
    waiting: set[object] = attrs.Factory(set)
    last_used: float = 0.0
    #: Its room is needed, so further requests wait until it is back.
    is_leaving: bool = False
    #: It goes as soon as it is idle, unless it is asked for again.
    is_retired: bool = False
    #: Ends with the failure, if there was one.
    loading: asyncio.Task[str | None] | None = None
    idle_timer: asyncio.TimerHandle | None = None

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.model is None else self.size or 0


class Pool:
    """Models come and go one at a time, in the order in which they were asked for."""

    def __init__(self, slots: Sequence[Slot], max_bytes: float = math.inf, idle_seconds: float = math.inf):
        self._slots = slots
        self._max_bytes = max_bytes
        self._idle_seconds = idle_seconds
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        # A long download or conversion does not hold up the models that are ready.
        self._preparer = ThreadPoolExecutor(1, "infermux-prepare")
        self._loader = ThreadPoolExecutor(1, "infermux-load")
        self._is_closed = False

    async def acquire(self, slot: Slot, cleanup: ExitStack) -> Any:
        """The model, which stays until `cleanup` is unwound."""
        cleanup.callback(self._release, slot, ticket := object())
        slot.is_retired = False
        if slot.model is not None and not slot.is_leaving:
            slot.users.add(ticket)
            return slot.model
        slot.waiting.add(ticket)
        slot.loading = slot.loading or self._spawn(self._bring(slot))
        if failure := await asyncio.shield(slot.loading):
            message = f"The model {slot.name!r} cannot be loaded. {failure}"
            raise ApiError(503, message, code="model_load_failed", headers={"X-Should-Retry": "false"})
        return slot.model

    def retire(self, slot: Slot) -> None:
        slot.is_retired = True
        self._time_idleness(slot)

    def close(self) -> None:
        self._is_closed = True
        for threads in (self._preparer, self._loader):
            threads.shutdown(cancel_futures=True)
        with ExitStack() as stack:
            for slot in self._loaded():
                stack.callback(slot.model.close)

    async def _bring(self, slot: Slot) -> str | None:
        loop = asyncio.get_running_loop()
        try:
            if slot.size is None:
                log.info("Preparing %s", slot.name)
                slot.size = await loop.run_in_executor(self._preparer, slot.recipe.prepare, self._checkpoint)
            async with self._turn:
                if slot.waiting and slot.model is None:
                    await self._make_room(slot.size)
                    await self._load(slot)
                slot.users |= slot.waiting
                self._time_idleness(slot)
        except Exception as error:
            is_known = isinstance(error, InfermuxError)
            log.error("Cannot load %s: %s", slot.name, error, exc_info=not is_known)
            return str(error) if is_known else "See the server's log."
        finally:
            slot.waiting.clear()
            slot.loading = None
        return None

    async def _make_room(self, size: int) -> None:
        """A model that is larger than the bound gets all of it."""
        while (loaded := self._loaded()) and sum(s.loaded_bytes for s in loaded) + size > self._max_bytes:
            victim = min(loaded, key=lambda slot: (bool(slot.users), slot.last_used))
            if not victim.users:
                await self._unload(victim, "to make room")
                continue
            victim.is_leaving = True
            self._released.clear()
            await self._released.wait()
            victim.is_leaving = False

    async def _load(self, slot: Slot) -> None:
        started, loop = time.perf_counter(), asyncio.get_running_loop()
        try:
            slot.model = await loop.run_in_executor(self._loader, slot.recipe.load, self._checkpoint)
        finally:
            self._loader.submit(_return_memory)
        slot.loads += 1
        log.info("Loaded %s in %.1f s: %s bytes", slot.name, time.perf_counter() - started, f"{slot.size:,}")
        if slot.loaded_bytes > self._max_bytes:
            log.warning("%s is larger than max_loaded_bytes, so no other model stays beside it.", slot.name)

    async def _unload(self, slot: Slot, reason: str) -> None:
        leaving, slot.model = [slot.model], None

        def free() -> None:
            leaving.pop().close()  # With the last reference to it.
            _return_memory()

        await asyncio.get_running_loop().run_in_executor(self._loader, free)
        log.info("Unloaded %s %s", slot.name, reason)

    def _release(self, slot: Slot, ticket: object) -> None:
        slot.waiting.discard(ticket)
        slot.users.discard(ticket)
        self._released.set()
        self._time_idleness(slot)

    def _time_idleness(self, slot: Slot) -> None:
        async def expire(since: float) -> None:
            async with self._turn:
                if slot.model is not None and slot.last_used == since and not (slot.users or slot.waiting):
                    await self._unload(slot, "because it was idle")

        slot.last_used = now = time.monotonic()
        if slot.idle_timer is not None:
            slot.idle_timer.cancel()
        if (seconds := 0 if slot.is_retired else self._idle_seconds) < math.inf:
            loop = asyncio.get_running_loop()
            slot.idle_timer = loop.call_later(seconds, lambda: self._spawn(expire(now)))

    def _loaded(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.model is not None]

    def _spawn(self, work: Coroutine[None, None, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _checkpoint(self, *_: object) -> None:
        if self._is_closed:
            raise ClosedError("The server is shutting down.")


def _return_memory() -> None:
    gc.collect()
    # glibc keeps what was freed, unless it is asked.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
