"""The `Engine` over any `Decoder`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import attrs

from infermux.contract.backend import LoadRequest
from infermux.contract.decoder import Decoder, DecoderInfo
from infermux.contract.errors import ConfigError, ModelError, UnsupportedFeatureError
from infermux.contract.metrics import GenerationMetrics, VLMPerfMetrics
from infermux.contract.protocols import Engine
from infermux.contract.results import Feature
from infermux.contract.settings import Request, SessionOptions
from infermux.engine.engine import RUNTIME_SETTINGS, BaseEngine, Runtime, fit_max_num_tokens
from infermux.engine.generation.drafts import Drafter, LookupDrafter, ModelDrafter
from infermux.engine.generation.routines import MAX_ROWS_A_STEP, Routines
from infermux.engine.session import BaseSession
from infermux.engine.sources.decoder import DecoderSource, PromptMaker
from infermux.engine.sources.source import Setup
from infermux.engine.worker.batching import BatchingScheduler
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.memory import Memory
from infermux.engine.worker.pictures import Pictures
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Slot
from infermux.engine.worker.scheduler import Scheduler
from infermux.models.adapter import AdapterReader
from infermux.models.conversion import choose_kv_cache_type
from infermux.models.rope import long_context_after
from infermux.models.vision import open_vision
from infermux.text.assets import TextAssets, read_text_assets
from infermux.text.formats.dialect import Hints
from infermux.text.grammars.compiler import GrammarCompiler
from infermux.text.tokenizer import fingerprint


class DecoderSession(BaseSession):
    def size_in_tokens(self, text: str) -> int:
        return len(self.engine.tokenizer.encode(text))


class DecoderEngine(BaseEngine):
    """Gives a `Decoder` the whole of `infermux.Engine`.

    `open_decoder` is called on the engine's worker thread, as is every method of what it returns.
    `assets` default to what the model's files hold.
    """

    session_type = DecoderSession
    supported = frozenset(
        {*attrs.fields_dict(SessionOptions), *attrs.fields_dict(Request), *RUNTIME_SETTINGS}
    )

    def __init__(
        self, request: LoadRequest, open_decoder: Callable[[], Decoder[Any]], assets: TextAssets | None = None
    ) -> None:
        self._open_decoder: Callable[[], Decoder[Any]] = open_decoder
        self._given_assets = assets
        super().__init__(request)
        ends = (self.tokenizer.decode([token], skip_special_tokens=False) for token in self.tokenizer.eos_ids)
        hints = Hints(
            stated=self._assets.reply_format,
            plugged=request.catalog.reply_formats,
            ends=tuple(filter(None, ends)),
        )
        prompts = PromptMaker(model=self.info.model, assets=self._assets, vision=self._vision, hints=hints)
        worker, routines, adapters, prefixes = self._worker, self._decoding, self._adapters, self._prefixes

        def new_source(setup: Setup) -> DecoderSource:  # Without `self`, which must be free to be dropped.
            prompts.require_usable(setup)
            path = setup.options.lora_path
            slot = Slot(adapter=adapters.read(path) if path else None)
            return DecoderSource(prompts, routines, slot, lambda: worker.post(lambda: prefixes.keep(slot)))

        self.session_services = attrs.evolve(
            self.session_services,
            new_source=new_source,
            grammars=self._grammars,
            rules=self._assets.rules,
            metrics_type=VLMPerfMetrics if self._vision else GenerationMetrics,
        )

    def open(self, request: LoadRequest) -> Runtime:
        self._adapters = AdapterReader(request)
        with ExitStack() as resources, ThreadPoolExecutor(1) as beside:
            if request.draft is not None:
                resources.callback(request.draft.close)
            # A tokenizer is slow to read, and some runtimes compile on one core.
            reading = beside.submit(lambda: self._given_assets or read_text_assets(request.model))
            decoder = self._open_decoder()
            del self._open_decoder  # It may hold the weights, which `close` must free.
            with ExitStack() as on_failure:
                on_failure.callback(decoder.close)
                self._assets = assets = reading.result()
                caches = _caches(request, decoder, assets.window)
                on_failure.pop_all()
            resources.callback(caches.close)
            self._vision = open_vision(request) if Feature.INPUT_EMBEDDINGS in caches.info.features else None
            if self._vision is not None:
                resources.callback(self._vision.close)
            self._grammars = GrammarCompiler(assets.tokenizer, caches.info.vocab_size)
            resources.callback(self._grammars.close)
            self._assemble(request, caches)
            return Runtime(
                weights=caches.info.weights,
                window=caches.max_num_tokens,
                close=resources.pop_all().close,
                tokenizer=assets.tokenizer,
                vocab_size=caches.info.vocab_size,
                features={*caches.info.features, Feature.TOKEN_IDS, Feature.LOGITS},
                sampling_defaults=assets.sampling_defaults,
            )

    def _assemble(self, request: LoadRequest, caches: Caches) -> None:
        settings, info = request.settings, caches.info
        choose_kv_cache_type(request, (info.cache_type or "default",))
        self._step_tokens = _step_tokens(request, info)
        multi_row = Feature.MULTI_ROW_LOGITS in info.features and not info.prefill_from_zero
        rows_a_step = min(MAX_ROWS_A_STEP, self._step_tokens) if multi_row else 1
        lacking = {
            "supported_lora_ranks": Feature.LORA not in info.features and "takes no adapters for this model",
            "num_draft_tokens": settings.num_draft_tokens >= rows_a_step
            and f"can check {rows_a_step - 1} drafted tokens in a step here",
            "image_longest_edge": self._vision is None and "does not see images with this model",
        }
        for name, cause in lacking.items():
            if cause and getattr(settings, name):
                raise UnsupportedFeatureError(
                    f"{name} is set, but {request.backend} on {request.device.name} {cause}."
                )
        kept_bytes = settings.prefix_cache_bytes
        self._prefixes = PrefixCache(
            caches, request.kv_cache_bytes // 4 if kept_bytes is None else kept_bytes
        )
        self._decoding = Routines(
            caches=caches,
            rows_a_step=rows_a_step,
            num_draft_tokens=settings.num_draft_tokens,
            new_drafter=LookupDrafter if request.draft is None else self._drafters_of(request.draft, info),
        )

    def _drafters_of(self, draft: Engine, info: DecoderInfo) -> Callable[[], Drafter]:
        if not isinstance(draft, DecoderEngine):
            raise UnsupportedFeatureError(
                f"The {draft.info.backend} backend hides its logits, so it cannot draft."
            )
        if fingerprint(draft.tokenizer) != fingerprint(self._assets.tokenizer):
            raise ModelError(
                f"The draft model {draft.info.model} must have the main model's tokenizer, and has another."
            )
        return lambda: ModelDrafter(draft._worker, draft._prefixes, draft._limits, info.vocab_size)

    def _scheduler(self, runtime: Runtime) -> Scheduler:
        pictures = Pictures(self._vision) if self._vision else None
        return BatchingScheduler(
            self._decoding.caches, self._prefixes, pictures, self._step_tokens, runtime.close
        )


def _caches(request: LoadRequest, decoder: Decoder[Any], window: int | None) -> Caches:
    memory = Memory(decoder.info, request.kv_cache_bytes)
    cost = f"{memory.token_bytes} a token" + (f" and {memory.claim(0)} a sequence" if memory.claim(0) else "")
    bounds = {
        f"the cache of {request.backend}": decoder.info.capacity,
        f"kv_cache_bytes = {memory.budget}, at {cost},": memory.longest_in(memory.budget),
    }
    return Caches(
        decoder,
        memory,
        backend=request.backend,
        max_num_tokens=fit_max_num_tokens(request, window, bounds),
        long_context_after=long_context_after(request.model.read_json("config.json")),
    )


def _step_tokens(request: LoadRequest, info: DecoderInfo) -> int:
    wanted, most = request.settings.sequence_batch_size, info.max_step_tokens
    if most and wanted > most:
        raise ConfigError(f"sequence_batch_size = {wanted} is over the {most} that {request.backend} takes.")
    return wanted or min(info.preferred_step_tokens, most or info.preferred_step_tokens)
