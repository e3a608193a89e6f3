"""The `Engine` over any `Decoder`."""

import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from typing import Any, Self

from infermux.contract.backend import LoadRequest
from infermux.contract.decoder import Decoder, DecoderInfo
from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.protocols import Session, Tokenizer
from infermux.contract.results import EngineInfo, Feature
from infermux.contract.settings import SessionOptions
from infermux.engine.caches import Caches
from infermux.engine.planning import Limits
from infermux.engine.scheduler import Scheduler
from infermux.engine.scoring import MAX_ROWS_A_STEP
from infermux.engine.session import DecoderSession
from infermux.engine.worker import Worker
from infermux.models.conversion import require_weights
from infermux.text.assets import TextAssets, read_text_assets

# For a model whose files state no window.
_DEFAULT_WINDOW = 2048


class DecoderEngine:
    """Gives a `Decoder` the whole of `infermux.Engine`.

    `open_decoder` is called on the engine's worker thread, as is every method of what it returns.
    `assets` default to what the model's files hold.
    """

    def __init__(
        self, request: LoadRequest, open_decoder: Callable[[], Decoder[Any]], assets: TextAssets | None = None
    ) -> None:
        started = time.perf_counter()
        settings = request.settings
        self.assets = assets = assets or read_text_assets(request.model)
        self.worker = Worker(lambda: _open_scheduler(request, open_decoder, assets.window))
        # Also runs when the engine is dropped, and when the program ends.
        self._stop = weakref.finalize(self, self.worker.stop)
        scheduler = self.worker.scheduler
        decoder = scheduler.caches.info
        self.info = EngineInfo(
            backend=request.backend,
            device=request.device.name,
            emulated=request.device.emulated,
            model=request.model.name,
            revision=request.model.revision,
            weights=decoder.weights,
            max_num_tokens=scheduler.caches.max_tokens,
            threads=request.threads,
            features=frozenset({*decoder.features, Feature.TOKEN_IDS, Feature.LOGITS}),
            reason=request.reason,
            skipped=request.skipped,
        )
        self.limits = Limits(
            max_num_tokens=self.info.max_num_tokens,
            vocab_size=decoder.vocab_size,
            max_top_k=settings.max_top_k,
        )
        self.steps_per_sync = settings.num_decode_steps_per_sync
        multi_row = Feature.MULTI_ROW_LOGITS in decoder.features and not decoder.prefill_from_zero
        self.rows_a_step = min(MAX_ROWS_A_STEP, scheduler.step_tokens) if multi_row else 1
        self._defaults = dict(assets.sampling_defaults)
        if cap := settings.max_top_k:
            self._defaults["top_k"] = min(self._defaults.get("top_k") or cap, cap)
        try:
            self._defaults |= self.limits.parse_options(SessionOptions, request.session_defaults, "[session]")
        except ConfigError:
            self.close()
            raise
        self.load_time = (time.perf_counter() - started) * 1000

    @property
    def tokenizer(self) -> Tokenizer:
        return self.assets.tokenizer

    def create_session(self, **options: Any) -> Session:
        self.worker.require_alive()
        given = self.limits.parse_options(SessionOptions, options, "create_session")
        return DecoderSession(self, SessionOptions(**self._defaults | given), datetime.now())

    def close(self) -> None:
        self.worker.stop()
        self._stop.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _open_scheduler(
    request: LoadRequest, open_decoder: Callable[[], Decoder[Any]], window: int | None
) -> Scheduler:
    with ExitStack() as on_failure:
        with reraised_as(ModelError, f"The {request.backend} backend cannot load {request.model.name}"):
            decoder = open_decoder()
        on_failure.callback(decoder.close)
        require_weights(request, decoder.info.weights)
        max_tokens = _max_num_tokens(request, decoder.info, window)
        caches = Caches(
            decoder, backend=request.backend, max_tokens=max_tokens, max_bytes=request.kv_cache_bytes
        )
        scheduler = Scheduler(caches, _step_tokens(request, decoder.info))
        on_failure.pop_all()
        return scheduler


def _max_num_tokens(request: LoadRequest, info: DecoderInfo, window: int | None) -> int:
    wanted = request.settings.max_num_tokens
    per_token = max(1, info.cache_bytes_per_token)
    bounds = {
        "the model's window": window or wanted or _DEFAULT_WINDOW,
        f"the cache of {request.backend}": info.capacity,
        f"kv_cache_bytes = {request.kv_cache_bytes}, at {per_token} a token,": request.kv_cache_bytes
        // per_token,
    }
    tokens, cause = min((tokens, cause) for cause, tokens in bounds.items() if tokens is not None)
    if tokens < (wanted or 1):
        raise ConfigError(f"max_num_tokens = {wanted or 1} does not fit: {cause} holds {tokens} tokens.")
    return wanted or tokens


def _step_tokens(request: LoadRequest, info: DecoderInfo) -> int:
    wanted, most = request.settings.sequence_batch_size, info.max_step_tokens
    if most and wanted > most:
        raise ConfigError(f"sequence_batch_size = {wanted} is over the {most} that {request.backend} takes.")
    return wanted or min(info.preferred_step_tokens, most or info.preferred_step_tokens)
