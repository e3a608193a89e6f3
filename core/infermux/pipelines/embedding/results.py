"""What an embedder and a reranker give."""

import math

import attrs
import numpy as np

from infermux.contract.metrics import GenerationMetrics
from infermux.contract.protocols import Floats


@attrs.define(kw_only=True)
class EmbeddingPerfMetrics(GenerationMetrics):
    """A step is a batch, and what it generates is a vector or a score for each of its texts."""

    num_texts: int = 0
    #: Those that were cut short to fit the model.
    num_truncated_texts: int = 0

    @property
    def texts_per_second(self) -> float:
        return self._per_second(self.num_texts)

    @property
    def tokens_per_second(self) -> float:
        return self._per_second(self.num_input_tokens)

    def _per_second(self, count: int) -> float:
        return 1000 * count / total if (total := math.fsum(self.raw.generate_durations)) else math.nan


@attrs.frozen(kw_only=True, eq=False)
class Embeddings:
    """A vector for each text."""

    #: `[texts, size]`, in the order given.
    vectors: Floats
    metrics: EmbeddingPerfMetrics = attrs.field(repr=False)


@attrs.frozen(kw_only=True, eq=False)
class Ranking:
    """How well each document answers the query."""

    #: One for each document, in the order given. Higher is more relevant.
    scores: Floats
    metrics: EmbeddingPerfMetrics = attrs.field(repr=False)

    @property
    def order(self) -> list[int]:
        """The documents' indices, best first. Equal scores keep the order given."""
        return [int(index) for index in np.argsort(-self.scores, kind="stable")]
