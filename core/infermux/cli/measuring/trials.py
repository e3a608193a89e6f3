"""One contender's turn, in a process of its own: its memory is its own, and its crash ends nothing else."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import attrs
import psutil

from infermux.contract.errors import ContextOverflowError, InferenceError, InputError
from infermux.contract.metrics import PerfMetrics
from infermux.contract.protocols import Engine, Floats
from infermux.contract.results import EngineInfo, Feature
from infermux.loading.config import Config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry

T = TypeVar("T")
_SCORED_TOKENS = 256
_WARM_UP_TOKENS = 4


@attrs.frozen(kw_only=True)
class Workload:
    #: Repeated as often as the prompt needs.
    text: str = attrs.field(repr=False)
    prompt_tokens: int
    new_tokens: int


@attrs.frozen(kw_only=True)
class Timing:
    load_ms: float
    ttft_ms: float
    tpot_ms: float
    #: Resident, after the request.
    memory_bytes: float


def in_new_process(trial: Callable[[Engine, Workload], T], config: Config, workload: Workload) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_with_engine, trial, config, workload).result()
        except BrokenProcessPool:
            raise InferenceError("Its process ended abruptly. It may have run out of memory.") from None


def score_text(engine: Engine, workload: Workload) -> tuple[EngineInfo, Floats | None]:
    """The log-probabilities after each of the text's first tokens, where the backend gives them."""
    if (needed := workload.prompt_tokens + workload.new_tokens) > engine.info.max_num_tokens:
        raise ContextOverflowError(needed, engine.info.max_num_tokens)
    ids = _text_ids(engine, workload)[: min(_SCORED_TOKENS, workload.prompt_tokens)]
    has_logits = Feature.LOGITS in engine.info.features
    return engine.info, engine.create_session().next_logprobs(ids) if has_logits else None


def time_request(engine: Engine, workload: Workload) -> Timing:
    ids = _text_ids(engine, workload)
    prompt = (ids * -(-workload.prompt_tokens // len(ids)))[: workload.prompt_tokens]

    def request(new_tokens: int) -> PerfMetrics:
        with engine.create_session() as session:
            session.add_tokens(prompt)
            return session.predict(temperature=0, max_new_tokens=new_tokens, ignore_eos=True).metrics

    request(min(_WARM_UP_TOKENS, workload.new_tokens))  # Runtimes make their kernels at a shape's first use.
    metrics = request(workload.new_tokens)
    return Timing(
        load_ms=metrics.load_time,
        ttft_ms=metrics.ttft.mean,
        tpot_ms=metrics.tpot.mean,
        memory_bytes=psutil.Process().memory_info().rss,
    )


def _with_engine(trial: Callable[[Engine, Workload], T], config: Config, workload: Workload) -> T:
    with load_engine(config, Registry.installed()) as engine:
        return trial(engine, workload)


def _text_ids(engine: Engine, workload: Workload) -> list[int]:
    if not (ids := engine.tokenizer.encode(workload.text, special=False)):
        raise InputError("The text has no tokens.")
    return ids
