"""Scores how well each document answers a query, by reading the two together."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import tokenizers

from infermux.contract.errors import InputError, ModelError
from infermux.contract.files import read_json
from infermux.contract.model.encoders import EncoderModel
from infermux.models.encoders.folder import has_architecture
from infermux.pipelines.embedding.base import (
    EncoderPipeline,
    OnProgress,
    checked_texts,
    problem_of,
)
from infermux.pipelines.embedding.heads import (
    Head,
    head_of_answer,
    head_of_classifier,
    head_of_modules,
    later_modules,
)
from infermux.pipelines.embedding.layers import Layer, sigmoid, torch_function
from infermux.pipelines.embedding.results import Ranking
from infermux.pipelines.embedding.templates import QWEN3_RERANKER
from infermux.pipelines.embedding.tokens import Format

MAX_QUERY_CHARACTERS = 100_000


class Reranker(EncoderPipeline):
    """A loaded cross-encoder. Threads may share it, and their documents then share batches."""

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt: str | None = None,
        truncate: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Ranking:
        """A score for each document, as sentence-transformers' `CrossEncoder` computes it.

        A document that has more than `max_tokens` together with the query raises `ContextOverflowError`,
        unless `truncate` is set. `prompt` and `on_progress` are as for `Embedder.embed`.
        """
        if problem := problem_of(query):
            raise InputError(f"The query {problem}")
        if len(query) > MAX_QUERY_CHARACTERS:
            raise InputError(f"The query has over {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
        texts = checked_texts(documents, "document")
        scores, metrics = self._run(
            texts, np.asarray, 1, query=query, prompt=prompt, truncate=truncate, on_progress=on_progress
        )
        return Ranking(scores=scores[:, 0], metrics=metrics)

    def _read_format(self, tokenizer: tokenizers.Tokenizer) -> Format:
        settings = self._settings
        answers = has_architecture(settings.config, "ForCausalLM")
        if not settings.takes_messages and not (answers and not settings.transformer):
            return super()._read_format(tokenizer)
        if (template := settings.template(tokenizer)).takes_pairs():
            return template
        if answers and settings.config.get("model_type") == "qwen3":
            return settings.template(tokenizer, QWEN3_RERANKER)
        raise ModelError(
            f"The chat template of {self.model} has no place for the roles query and document, so it cannot "
            "rerank. Choose a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )

    def _read_head(self, graph: EncoderModel | None, tokenizer: tokenizers.Tokenizer) -> Head:
        head = self._scorer(graph, tokenizer)
        return attrs.evolve(head, layers=(*head.layers, self._activation()))

    def _scorer(self, graph: EncoderModel | None, tokenizer: tokenizers.Tokenizer) -> Head:
        model, config = self._settings.model, self._settings.config
        modules = dict(later_modules(model))
        if "Pooling" in modules:
            width = graph.states.width if graph else config["hidden_size"]
            head = head_of_modules(model, width)
            self._require_one_label(head(np.ones((1, width * len(head.pooling)), np.float32)).shape[1])
            return head
        if others := modules.keys() - {"LogitScore", "Dropout"}:
            raise ModelError(f"{self.model} has a {min(others)} module with no Pooling before it.")
        if has_architecture(config, "ForSequenceClassification"):
            self._require_one_label(config.get("num_labels") or len(config.get("id2label") or range(2)))
            return head_of_classifier(model, graph) if graph else Head(pooling=("cls",))
        if graph is None:
            raise ModelError(
                f"{self.model} is an export of a language model. To rerank, load its checkpoint."
            )
        tokens: dict[str, Any] = {
            "true_token_id": tokenizer.token_to_id("yes"),
            "false_token_id": tokenizer.token_to_id("no"),
        }
        if "LogitScore" in modules:
            tokens = read_json(modules["LogitScore"] / "config.json")
        elif None in tokens.values():
            raise ModelError(f"{self.model} cannot rerank: its tokenizer lacks the token 'yes' or 'no'.")
        return head_of_answer(model, graph, tokens["true_token_id"], tokens.get("false_token_id"))

    def _require_one_label(self, labels: int) -> None:
        if labels != 1:
            raise ModelError(
                f"{self.model} is a classifier with {labels} labels, and a reranker gives one score. "
                "Choose a cross-encoder that was trained to rank."
            )

    def _activation(self) -> Layer:
        """From where each release of sentence-transformers has kept it, the latest first."""
        config = self._settings.config
        path = (
            self._settings.general.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        return torch_function(path, self.model) if path else sigmoid
