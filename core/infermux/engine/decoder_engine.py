"""The `Engine` over any `Decoder`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import attrs

from infermux.contract.backend import LoadRequest
from infermux.contract.decoder import Decoder, DecoderInfo
from infermux.contract.errors import ConfigError
from infermux.contract.results import Feature
from infermux.contract.settings import Request, SessionOptions
from infermux.engine.batching import BatchingScheduler
from infermux.engine.caches import Caches
from infermux.engine.decoder_session import DecoderSession
from infermux.engine.engine import BaseEngine, Runtime, fit_max_num_tokens
from infermux.engine.scheduler import Scheduler
from infermux.engine.scoring import MAX_ROWS_A_STEP
from infermux.text.assets import TextAssets, read_text_assets


class DecoderEngine(BaseEngine):
    """Gives a `Decoder` the whole of `infermux.Engine`.

    `open_decoder` is called on the engine's worker thread, as is every method of what it returns.
    `assets` default to what the model's files hold.
    """

    session_type = DecoderSession
    supported = frozenset(
        {
            *attrs.fields_dict(SessionOptions),
            *attrs.fields_dict(Request),
            "kv_cache_bytes",
            "sequence_batch_size",
        }
    )

    def __init__(
        self, request: LoadRequest, open_decoder: Callable[[], Decoder[Any]], assets: TextAssets | None = None
    ) -> None:
        self._open_decoder: Callable[[], Decoder[Any]] = open_decoder
        self._given_assets = assets
        super().__init__(request)

    def open(self, request: LoadRequest) -> Runtime:
        self._assets = assets = self._given_assets or read_text_assets(request.model)
        decoder = self._open_decoder()
        del self._open_decoder  # It may hold the weights, which `close` must free.
        info = decoder.info
        with ExitStack() as on_failure:
            on_failure.callback(decoder.close)
            per_token = max(1, info.cache_bytes_per_token)
            budget = f"kv_cache_bytes = {request.kv_cache_bytes}, at {per_token} a token,"
            bounds = {
                f"the cache of {request.backend}": info.capacity,
                budget: request.kv_cache_bytes // per_token,
            }
            max_tokens = fit_max_num_tokens(request, assets.window, bounds)
            self._step_tokens = _step_tokens(request, info)
            on_failure.pop_all()
        self._caches = Caches(
            decoder, backend=request.backend, max_tokens=max_tokens, max_bytes=request.kv_cache_bytes
        )
        multi_row = Feature.MULTI_ROW_LOGITS in info.features and not info.prefill_from_zero
        self._rows_a_step = min(MAX_ROWS_A_STEP, self._step_tokens) if multi_row else 1
        return Runtime(
            weights=info.weights,
            window=max_tokens,
            tokenizer=assets.tokenizer,
            vocab_size=info.vocab_size,
            features={*info.features, Feature.TOKEN_IDS, Feature.LOGITS},
            sampling_defaults=assets.sampling_defaults,
        )

    def _scheduler(self, runtime: Runtime) -> Scheduler:
        return BatchingScheduler(self._caches, self._step_tokens)


def _step_tokens(request: LoadRequest, info: DecoderInfo) -> int:
    wanted, most = request.settings.sequence_batch_size, info.max_step_tokens
    if most and wanted > most:
        raise ConfigError(f"sequence_batch_size = {wanted} is over the {most} that {request.backend} takes.")
    return wanted or min(info.preferred_step_tokens, most or info.preferred_step_tokens)
