"""What a transcriber, a speaker and a painter have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from infermux.contract.backend import LoadRequest


class Pipeline(ABC):
    #: What really runs, spelt as the settings are.
    model: str
    backend: str
    device: str

    def __init__(self, request: LoadRequest) -> None:
        self.model, self.backend, self.device = request.model.name, request.backend, request.device.name

    @abstractmethod
    def close(self) -> None:
        """Wait for the running step, and free the model. It may be done twice."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def milliseconds_since(started: float) -> float:
    return (time.perf_counter() - started) * 1000


def real_time_factor(computing: Sequence[float], audio: Sequence[float]) -> float:
    return math.fsum(computing) / total if (total := math.fsum(audio)) else math.nan
