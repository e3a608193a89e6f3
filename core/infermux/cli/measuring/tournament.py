"""Scores each contender once, then times them in turns, since a machine's speed drifts."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import attrs

from infermux.cli.measuring.accuracy import mean_divergence
from infermux.cli.measuring.contenders import Contender
from infermux.cli.measuring.trials import Timing, Workload, in_new_process, score_text, time_request
from infermux.cli.terminal import note
from infermux.contract.errors import InfermuxError
from infermux.contract.protocols import Floats
from infermux.contract.results import EngineInfo
from infermux.loading.config import Config
from infermux.loading.registry import Registry
from infermux.loading.selection import first_that_runs
from infermux.models.layout import CHECKPOINT

_WEIGHT_TYPES = ("float32", "float16", "int8", "int4")
_REFERENCE = Contender("reference", "float32")


@attrs.frozen(kw_only=True)
class Result:
    info: EngineInfo
    #: From float32. `None` where the model has no such form here.
    kl: float | None
    rounds: list[Timing] = attrs.Factory(list)

    @property
    def median(self) -> Timing:
        columns = zip(*map(attrs.astuple, self.rounds), strict=True)
        return Timing(**dict(zip(attrs.fields_dict(Timing), map(statistics.median, columns), strict=True)))


class Tournament:
    def __init__(self, config: Config, registry: Registry, workload: Workload) -> None:
        self._config = config
        self._registry = registry
        self._workload = workload
        self.results: dict[Contender, Result] = {}
        #: Why each of the others did not run.
        self.skipped: dict[Contender, str] = {}

    def run(self, contenders: Sequence[Contender], rounds: int) -> None:
        self._score(self._with_weight_types(contenders))
        for number in range(1, rounds + 1):
            for contender in list(self.results)[:: 1 if number % 2 else -1]:
                note(f"round {number} of {rounds}: {contender} ...")
                with self._skipping(contender):
                    timing = in_new_process(time_request, contender.configured(self._config), self._workload)
                    self.results[contender].rounds.append(timing)

    def _with_weight_types(self, contenders: Sequence[Contender]) -> list[Contender]:
        """A checkpoint converts to every type, and a runtime's own format has one."""
        field = []
        for contender in contenders:
            with self._skipping(contender):
                config = contender.configured(self._config)
                form = first_that_runs(config, self._registry, lambda selection: selection.model.format)
                types = _WEIGHT_TYPES if (form, contender.weights) == (CHECKPOINT, "auto") else ()
                field += [Contender(contender.backend, weights) for weights in types] or [contender]
        return list(dict.fromkeys(field))

    def _score(self, contenders: Sequence[Contender]) -> None:
        exact = None
        # float32 goes first: it is the same on every backend, so the first of them is the standard.
        for contender in sorted(contenders, key=lambda contender: contender.weights != "float32"):
            note(f"preparing {contender} ...")
            with self._skipping(contender):
                info, logprobs = in_new_process(
                    score_text, contender.configured(self._config), self._workload
                )
                if not self.results:
                    exact = logprobs if info.weights == "float32" else self._reference()
                kl = None if exact is None or logprobs is None else mean_divergence(exact, logprobs)
                self.results[contender] = Result(info=info, kl=kl)
        self.results = {
            contender: self.results[contender] for contender in contenders if contender in self.results
        }

    def _reference(self) -> Floats | None:
        note(f"preparing {_REFERENCE} ...")
        settings = self._config.settings
        plain = attrs.evolve(
            settings, device="cpu", activation_data_type="default", kv_cache_type="default", draft_model=None
        )
        with suppress(InfermuxError):  # It reads only checkpoints.
            config = _REFERENCE.configured(self._config.with_settings(plain))
            return in_new_process(score_text, config, self._workload)[1]
        return None

    @contextmanager
    def _skipping(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except InfermuxError as error:
            self.results.pop(contender, None)
            self.skipped[contender] = str(error)
