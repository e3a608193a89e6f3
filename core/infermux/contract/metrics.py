"""Timings of generation. Every time is in milliseconds, and every statistic comes from `raw`."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import attrs
import numpy as np


@attrs.frozen(kw_only=True)
class MeanStd:
    """A mean and a population standard deviation; NaN without samples."""

    mean: float = math.nan
    std: float = math.nan

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        return cls(mean=float(np.mean(samples)), std=float(np.std(samples))) if samples else cls()


@attrs.frozen(kw_only=True)
class SummaryStats(MeanStd):
    """`MeanStd` with the extremes."""

    min: float = math.nan
    max: float = math.nan

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        if not samples:
            return cls()
        return attrs.evolve(super().of(samples), min=min(samples), max=max(samples))


@attrs.define(kw_only=True)
class RawMetrics:
    """The samples behind `PerfMetrics`."""

    # One sample a call.
    generate_durations: list[float] = attrs.Factory(list)
    tokenization_durations: list[float] = attrs.Factory(list)
    detokenization_durations: list[float] = attrs.Factory(list)
    inference_durations: list[float] = attrs.Factory(list)
    times_to_first_token: list[float] = attrs.Factory(list)
    steps_per_call: list[int] = attrs.Factory(list)
    # One sample a step: wall time, time in the runtime, tokens yielded, time since the call began.
    durations: list[float] = attrs.Factory(list)
    token_infer_durations: list[float] = attrs.Factory(list)
    batch_sizes: list[int] = attrs.Factory(list)
    new_token_times: list[float] = attrs.Factory(list)
    # One sample a compiled grammar.
    grammar_compile_times: list[float] = attrs.Factory(list)


@runtime_checkable
class PerfMetrics(Protocol):
    """What a call cost, with one meaning on every backend. `add` and `+` pool calls."""

    load_time: float
    num_input_tokens: int
    num_cached_tokens: int
    num_generated_tokens: int
    num_drafted_tokens: int
    num_accepted_tokens: int
    grammar_compiler_init_times: dict[str, float]
    raw: RawMetrics

    @property
    def ttft(self) -> MeanStd:
        """From the call to the first token: the queue, the prefill still to do, and the first sampling."""

    @property
    def tpot(self) -> MeanStd:
        """Each later step's duration over the tokens it yielded, one sample a token."""

    @property
    def ipot(self) -> MeanStd:
        """`tpot`, counting only the time inside the runtime."""

    @property
    def throughput(self) -> MeanStd:
        """Tokens a second, derived from `tpot`."""

    @property
    def inference_duration(self) -> MeanStd:
        """A call's time inside the runtime."""

    @property
    def generate_duration(self) -> MeanStd:
        """A call's time, without what the caller spent in callbacks or between chunks."""

    @property
    def tokenization_duration(self) -> MeanStd:
        """Rendering and tokenizing a call's input."""

    @property
    def detokenization_duration(self) -> MeanStd:
        """Turning a call's tokens into text."""

    @property
    def grammar_compile_time(self) -> SummaryStats:
        """Compiling a grammar."""

    def add(self, other: "PerfMetrics") -> Self:
        """Pool `other` into these metrics, and return them."""

    def __add__(self, other: "PerfMetrics") -> Self:
        """Both pooled, as a new object."""

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain JSON values, with percentiles of TTFT and TPOT. NaN becomes `None`."""


@attrs.define(kw_only=True)
class GenerationMetrics:
    """The `PerfMetrics` of text generation. An empty one is the identity of `add`."""

    load_time: float = 0.0
    num_input_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0
    grammar_compiler_init_times: dict[str, float] = attrs.Factory(dict)
    raw: RawMetrics = attrs.field(factory=RawMetrics, repr=False)

    @classmethod
    def of_call(cls, steps: Sequence[tuple[float, float, int]], **counts: Any) -> Self:
        """The metrics of one call, from each step's wall time, time in the runtime and tokens."""
        durations = [step[0] for step in steps]
        in_runtime = [step[1] for step in steps]
        tokens = [step[2] for step in steps]
        metrics = cls(num_generated_tokens=sum(tokens), **counts)
        metrics.raw = attrs.evolve(
            metrics.raw,
            generate_durations=[math.fsum(durations)],
            inference_durations=[math.fsum(in_runtime)],
            times_to_first_token=durations[:1],
            steps_per_call=[len(steps)],
            durations=durations,
            token_infer_durations=in_runtime,
            batch_sizes=tokens,
            new_token_times=np.cumsum(durations).tolist(),
        )
        return metrics

    @property
    def ttft(self) -> MeanStd:
        return MeanStd.of(self.raw.times_to_first_token)

    @property
    def tpot(self) -> MeanStd:
        return MeanStd.of(self._per_later_token(self.raw.durations))

    @property
    def ipot(self) -> MeanStd:
        return MeanStd.of(self._per_later_token(self.raw.token_infer_durations))

    @property
    def throughput(self) -> MeanStd:
        tpot = self.tpot
        if not tpot.mean > 0:
            return MeanStd()
        return MeanStd(mean=1000 / tpot.mean, std=1000 * tpot.std / tpot.mean**2)

    @property
    def inference_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.inference_durations)

    @property
    def generate_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.generate_durations)

    @property
    def tokenization_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.tokenization_durations)

    @property
    def detokenization_duration(self) -> MeanStd:
        return MeanStd.of(self.raw.detokenization_durations)

    @property
    def grammar_compile_time(self) -> SummaryStats:
        return SummaryStats.of(self.raw.grammar_compile_times)

    def add(self, other: PerfMetrics) -> Self:
        for name in attrs.fields_dict(type(self)):
            if name.startswith("num_"):
                setattr(self, name, getattr(self, name) + getattr(other, name, 0))
        for name in attrs.fields_dict(type(self.raw)):
            getattr(self.raw, name).extend(getattr(other.raw, name, ()))
        self.load_time = max(self.load_time, other.load_time)
        for name, duration in other.grammar_compiler_init_times.items():
            known = self.grammar_compiler_init_times.get(name, 0.0)
            self.grammar_compiler_init_times[name] = max(known, duration)
        return self

    def __add__(self, other: PerfMetrics) -> Self:
        return copy.deepcopy(self).add(other)

    def to_dict(self) -> dict[str, Any]:
        result = attrs.asdict(self)
        raw = result.pop("raw")
        for name in dir(type(self)):
            if isinstance(getattr(type(self), name), property):
                result[name] = _plain(getattr(self, name))
        result["ttft"] |= _percentiles(self.raw.times_to_first_token)
        result["tpot"] |= _percentiles(self._per_later_token(self.raw.durations))
        return result | {"raw": raw}

    def _per_later_token(self, durations: Sequence[float]) -> list[float]:
        """One sample a token, leaving out each call's first step."""
        samples: list[float] = []
        start = 0
        for count in self.raw.steps_per_call:
            later = slice(start + 1, start + count)
            for duration, tokens in zip(durations[later], self.raw.batch_sizes[later], strict=True):
                samples.extend(duration / tokens for _ in range(tokens))
            start += count
        return samples


@attrs.define(kw_only=True)
class RawVLMMetrics(RawMetrics):
    """The samples behind `VLMPerfMetrics`."""

    prepare_embeddings_durations: list[float] = attrs.Factory(list)


@attrs.define(kw_only=True)
class VLMPerfMetrics(GenerationMetrics):
    """The `PerfMetrics` of a model that sees images."""

    raw: RawVLMMetrics = attrs.field(factory=RawVLMMetrics, repr=False)

    @property
    def prepare_embeddings_duration(self) -> MeanStd:
        """A call's time turning images into embeddings. It is a part of `ttft`."""
        return MeanStd.of(self.raw.prepare_embeddings_durations)


def _plain(statistic: MeanStd | float) -> Any:
    if isinstance(statistic, MeanStd):
        return {name: _plain(value) for name, value in attrs.asdict(statistic).items()}
    return None if math.isnan(statistic) else statistic


def _percentiles(samples: Sequence[float]) -> dict[str, float | None]:
    return {f"p{q}": float(np.percentile(samples, q)) if samples else None for q in (50, 90, 99)}
