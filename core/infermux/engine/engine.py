"""The calls of an `Engine`, written once over a runtime that lives on a worker thread."""

import functools
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import attrs

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import (
    ConfigError,
    ModelError,
    SessionFileError,
    UnsupportedFeatureError,
    reraised_as,
)
from infermux.contract.protocols import Session, Tokenizer
from infermux.contract.results import EngineInfo, Feature
from infermux.contract.settings import Request, SessionOptions
from infermux.engine.history.saved.format import read_session
from infermux.engine.history.text import HiddenTokenizer
from infermux.engine.limits import Limits
from infermux.engine.services import Services
from infermux.engine.session import BaseSession, restore
from infermux.engine.worker.scheduler import Scheduler
from infermux.engine.worker.thread import Worker
from infermux.models.conversion import require_weights
from infermux.text.tokenizer import fingerprint

# For a model that states no window.
_DEFAULT_WINDOW = 2048
_OPTIONS = {*attrs.fields_dict(SessionOptions), *attrs.fields_dict(Request)}
_HANDLED_HERE = {"max_new_tokens", "stop", "num_responses", "on_overflow", "continue_final_message"}
_UNSET = (None, 0, (), "", "default")
#: The settings that an engine must name in `supported` to be given.
RUNTIME_SETTINGS = (
    "kv_cache_bytes",
    "kv_cache_type",
    "prefix_cache_bytes",
    "sequence_batch_size",
    "supported_lora_ranks",
    "image_longest_edge",
    "num_draft_tokens",
    "draft_model",
)


@attrs.frozen(kw_only=True)
class Runtime:
    """What `BaseEngine.open` loaded."""

    #: The weights' real type, spelt as the `weights` setting is.
    weights: str
    #: The most tokens that a session can hold.
    window: int | None
    #: Frees it, on the worker thread. It should hold no reference to the engine.
    close: Callable[[], object] = lambda: None
    tokenizer: Tokenizer = attrs.Factory(HiddenTokenizer)
    vocab_size: int = 2**31
    features: Collection[Feature] = ()
    sampling_defaults: Mapping[str, Any] = attrs.Factory(dict)


class BaseEngine(ABC):
    """All of `infermux.Engine`, for a runtime that supplies `open` and a `session_type`."""

    session_type: ClassVar[type[BaseSession]]
    #: The sampling options, and settings such as `kv_cache_bytes`, that it honours. Others are refused.
    supported: ClassVar[Collection[str]] = ()

    def __init__(self, request: LoadRequest) -> None:
        started = time.perf_counter()
        settings = request.settings
        for name, needs in ({name: name for name in RUNTIME_SETTINGS} | {"max_top_k": "top_k"}).items():
            if needs not in self.supported and getattr(settings, name) not in _UNSET:
                raise UnsupportedFeatureError(
                    f"The {request.backend} backend has no '{name}'. Leave it unset."
                )
        opened: list[Runtime] = []

        def open_on_worker() -> Scheduler:
            with reraised_as(ModelError, f"The {request.backend} backend cannot load {request.model.name}"):
                opened.append(self.open(request))
            return self._scheduler(opened[0])

        self._worker = Worker(open_on_worker)
        # Also runs when the engine is dropped, and when the program ends.
        self._stop = weakref.finalize(self, self._worker.stop)
        try:
            self._adopt(opened[0], request)
        except BaseException:
            self.close()
            raise
        self.session_services = Services(
            worker=self._worker,
            limits=self._limits,
            fingerprint=functools.cache(functools.partial(fingerprint, self.tokenizer)),
            steps_per_sync=settings.num_decode_steps_per_sync,
            load_time=(time.perf_counter() - started) * 1000,
        )

    @abstractmethod
    def open(self, request: LoadRequest) -> Runtime:
        """Load the model. It runs on the worker thread."""

    def create_session(self, **options: Any) -> Session:
        self._worker.require_alive()
        given = self._limits.parse_options(SessionOptions, options, "create_session")
        return self.session_type(self, SessionOptions(**self._defaults | given))

    def restore_session(self, path: str | os.PathLike[str]) -> Session:
        self._worker.require_alive()
        saved = read_session(path)
        if saved.tokenizer != self.session_services.fingerprint():
            raise SessionFileError(
                f"{path} was saved from {saved.model}, and {self.info.model} on {self.info.backend} has "
                "another tokenizer. Load a model with the same one."
            )
        capped = {"top_k": self._limits.max_top_k} | saved.options
        options = self._limits.parse_options(SessionOptions, capped, str(path))
        session = self.session_type(self, SessionOptions(**options))
        with reraised_as(SessionFileError, f"{path} is damaged"):
            restore(session, saved)
        return session

    def close(self) -> None:
        self._worker.stop()
        self._stop.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _scheduler(self, runtime: Runtime) -> Scheduler:
        return Scheduler(runtime.close)

    def _adopt(self, runtime: Runtime, request: LoadRequest) -> None:
        settings = request.settings
        require_weights(request, runtime.weights)
        self.tokenizer = runtime.tokenizer
        self.info = EngineInfo(
            backend=request.backend,
            device=request.device.name,
            emulated=request.device.emulated,
            model=request.model.name,
            revision=request.model.revision,
            weights=runtime.weights,
            max_num_tokens=fit_max_num_tokens(request, runtime.window, {}),
            threads=request.threads,
            features=frozenset({*runtime.features, *([Feature.GRAPH] if request.graph_loader else [])}),
            reason=request.reason,
            skipped=request.skipped,
        )
        self._limits = Limits(
            max_num_tokens=self.info.max_num_tokens,
            vocab_size=runtime.vocab_size,
            max_top_k=settings.max_top_k,
            refused=_OPTIONS - _HANDLED_HERE - set(self.supported),
            backend=request.backend,
        )
        self._defaults = dict(runtime.sampling_defaults)
        if cap := settings.max_top_k:
            self._defaults["top_k"] = min(self._defaults.get("top_k") or cap, cap)
        self._defaults |= self._limits.parse_options(SessionOptions, request.session_defaults, "[session]")


def fit_max_num_tokens(request: LoadRequest, window: int | None, bounds: Mapping[str, int | None]) -> int:
    """The setting, or else the most that the window and the named `bounds` allow."""
    wanted = request.settings.max_num_tokens
    bounds = {"the model's window": window or wanted or _DEFAULT_WINDOW, **bounds}
    tokens, cause = min((tokens, cause) for cause, tokens in bounds.items() if tokens is not None)
    if tokens < (wanted or 1):
        raise ConfigError(f"max_num_tokens = {wanted or 1} does not fit: {cause} holds {tokens} tokens.")
    return wanted or tokens
