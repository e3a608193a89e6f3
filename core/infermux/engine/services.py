"""What an engine lends to each of its sessions."""

from collections.abc import Callable
from typing import Protocol

import attrs

from infermux.contract.generation import GenerationRules
from infermux.contract.metrics import GenerationMetrics
from infermux.contract.protocols import Engine
from infermux.engine.limits import Limits
from infermux.engine.sources.source import Setup, Source
from infermux.engine.worker.thread import Worker
from infermux.text.grammars.compiler import GrammarCompiler


@attrs.frozen(kw_only=True)
class Services:
    worker: Worker
    limits: Limits
    #: `None` where each session supplies its own text.
    new_source: Callable[[Setup], Source] | None = None
    grammars: GrammarCompiler | None = None
    rules: GenerationRules = GenerationRules()
    #: Of the tokenizer. It is slow to compute, and only saving needs it.
    fingerprint: Callable[[], str]
    steps_per_sync: int
    metrics_type: type[GenerationMetrics] = GenerationMetrics
    #: In milliseconds.
    load_time: float


class Host(Engine, Protocol):
    """An engine, as its sessions see it."""

    session_services: Services
