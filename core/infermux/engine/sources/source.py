"""What a session leaves to the kind of its runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from typing import Any, Self

import attrs

from infermux.contract.protocols import Floats
from infermux.contract.settings import SessionOptions
from infermux.engine.generation.loop import Plan, Report, Start
from infermux.engine.history.raw import History
from infermux.engine.worker.jobs import Job, Routine

#: Runs a routine on the worker, and waits for its result. That is `None` after a cancel.
Run = Callable[[Callable[[Job[Any]], Routine]], Any]


@attrs.frozen(kw_only=True)
class Setup:
    """What a session's prompts are made with."""

    options: SessionOptions
    #: The date that its chat template prints.
    started: datetime


class Source(ABC):
    """One session's. `start` runs on the worker, and the rest on the caller's thread."""

    @abstractmethod
    def empty_history(self, setup: Setup, *, is_chat: bool) -> History: ...

    @abstractmethod
    def inherited(self, history: History, parent: Setup, setup: Setup) -> History:
        """A parent's history, as its clone holds it."""

    @abstractmethod
    def start(self, report: Report, *, plan: Plan) -> Start:
        """The candidates of a reply."""

    @abstractmethod
    def prefill(self, history: History, run: Run, clone: Self | None) -> None:
        """Compute the history, and share that with `clone`."""

    @abstractmethod
    def score(self, history: History, ids: list[int], run: Run) -> Floats:
        """The log-probabilities of what follows each of `ids`."""

    @abstractmethod
    def close(self) -> None:
        """Free what the worker holds for the session."""
