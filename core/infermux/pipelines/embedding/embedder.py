"""Turns texts into vectors."""

from collections.abc import Iterable

import numpy as np
import tokenizers

from infermux.contract.errors import ConfigError, ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderModel
from infermux.contract.protocols import Floats
from infermux.models.encoders.folder import MODULES, has_architecture
from infermux.pipelines.embedding.base import EncoderPipeline, OnProgress, checked_texts
from infermux.pipelines.embedding.heads import Head, head_of_modules
from infermux.pipelines.embedding.layers import to_unit_length
from infermux.pipelines.embedding.results import Embeddings


class Embedder(EncoderPipeline):
    """A loaded embedding model. Threads may share it, and their texts then share batches."""

    #: The length of its vectors.
    size: int

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Embeddings:
        """A vector for each text, pooled and normalised as the model's own files say.

        `prompt` is the name of one of `prompts`. `dimensions` keeps only so many leading values, and
        normalises again if the model normalises. A text of more than `max_tokens` raises
        `ContextOverflowError`, unless `truncate` is set. `on_progress(done, total)` is called after each
        batch, and cancels by returning `True`.
        """
        size = self.size if dimensions is None else dimensions
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or not 0 < size <= self.size:
            raise ConfigError(
                f"dimensions is {size!r:.40}, and {self.model} takes a whole number from 1 to {self.size}."
            )

        def shorten(rows: Floats) -> Floats:
            return to_unit_length(rows[:, :size]) if self._head.normalizes else rows[:, :size]

        vectors, metrics = self._run(
            checked_texts(texts, "text"),
            shorten,
            size,
            prompt=prompt,
            truncate=truncate,
            on_progress=on_progress,
        )
        return Embeddings(vectors=vectors, metrics=metrics)

    def _read_head(self, graph: EncoderModel | None, tokenizer: tokenizers.Tokenizer) -> Head:
        model, config = self._settings.model, self._settings.config
        width = (
            graph.states.width
            if graph
            else ModelConfig(config).count("hidden_size", if_unset=config.get("dim"))
        )
        if model.find(MODULES):
            head = head_of_modules(model, width)
        else:  # As sentence-transformers does.
            head = Head(pooling=("lasttoken" if has_architecture(config, "ForCausalLM") else "mean",))
        self.size = head(np.ones((1, width * len(head.pooling)), np.float32)).shape[1]
        if (stated := self._settings.general.get("truncate_dim")) is not None:
            if type(stated) is not int or stated < 1:
                raise ModelError(f"truncate_dim is {stated!r:.40} in the files of {self.model}, not a count.")
            self.size = min(self.size, stated)
        return head
