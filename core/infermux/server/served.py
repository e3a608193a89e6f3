"""The models that a server loads at its start. No request can add one."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import attrs

from infermux.contract.errors import CancelledError
from infermux.contract.protocols import Engine, Progress
from infermux.loading.config import Config
from infermux.loading.load import load_engine
from infermux.loading.pipelines import load_pipeline
from infermux.loading.registry import Registry
from infermux.pipelines.diffusion import Painter
from infermux.pipelines.speech import Speaker
from infermux.pipelines.whisper import Transcriber
from infermux.server.errors import ApiError

M = TypeVar("M")
T = TypeVar("T")
#: Takes any arguments, so that it can be a pipeline's callback, and raises once the client has left.
Checkpoint = Callable[..., None]
_PIPELINES: dict[str, Any] = {"transcriber": Transcriber, "speaker": Speaker, "painter": Painter}


@attrs.frozen
class Named(Generic[M]):
    name: str
    model: M


@attrs.frozen
class InTurns(Named[M]):
    """Does one request's work at a time, off the event loop."""

    _thread: ThreadPoolExecutor = attrs.field(init=False, factory=lambda: ThreadPoolExecutor(1))

    async def run(self, work: Callable[[M, Checkpoint], T]) -> T:
        abandoned = threading.Event()

        def checkpoint(*_: object) -> None:
            if abandoned.is_set():
                raise CancelledError("The client has left.")

        try:
            return await asyncio.wrap_future(self._thread.submit(work, self.model, checkpoint))
        finally:
            abandoned.set()


@attrs.frozen(kw_only=True)
class Served:
    engine: Named[Engine] | None = None
    transcriber: InTurns[Transcriber] | None = None
    speaker: InTurns[Speaker] | None = None
    painter: InTurns[Painter] | None = None

    @property
    def names(self) -> list[str]:
        return [named.name for named in attrs.astuple(self, recurse=False) if named]


N = TypeVar("N", bound=Named[Any])


def require_model(named: N | None, asked: str | None, flag: str) -> N:
    if named is None:
        message = f"This server has no model for this route. Start it with {flag}."
    elif asked not in (None, named.name):
        message = f"The model {asked!r:.200} is not served on this route. Use {named.name!r}."
    else:
        return named
    raise ApiError(404, message, code="model_not_found", param="model")


@contextmanager
def load_served(config: Config, name: str | None, progress: Progress | None = None) -> Iterator[Served]:
    """Each pipeline that `config` has a table for. The default text model loads only if there is none."""
    registry, loaded = Registry.installed(), dict[str, Any]()
    with ExitStack() as stack:
        for kind, create in _PIPELINES.items():
            if any(kind in layer.pipelines for layer in config.layers):
                own = config.for_pipeline(kind)
                model = stack.enter_context(load_pipeline(own, registry, create, progress))
                loaded[kind] = InTurns(own.settings.variant or own.settings.model, model)
        tables = [table for layer in config.layers for table in (layer.engine, *layer.targets)]
        if not loaded or any("model" in table for table in tables):
            engine = stack.enter_context(load_engine(config, registry, progress))
            loaded["engine"] = Named(name or engine.info.model, engine)
        yield Served(**loaded)
