"""What an embedder and a reranker share: from texts, through batches, to one row for each."""

import functools
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import closing

import numpy as np
import tokenizers

from infermux.contract.backend import LoadRequest
from infermux.contract.encoder import Encoder
from infermux.contract.errors import (
    CancelledError,
    InferenceError,
    InputError,
)
from infermux.contract.model.encoders import EncoderModel
from infermux.contract.protocols import Floats
from infermux.models.encoders.conversion import described
from infermux.models.encoders.folder import has_architecture
from infermux.models.encoders.replay import vocab_size_of
from infermux.models.layout import CHECKPOINT
from infermux.pipelines.base import Pipeline, milliseconds_since
from infermux.pipelines.embedding.batching import Batcher
from infermux.pipelines.embedding.errors import BadTextError, TextOverflowError
from infermux.pipelines.embedding.exports import ExportedEncoder
from infermux.pipelines.embedding.heads import Head
from infermux.pipelines.embedding.pooling import pool
from infermux.pipelines.embedding.results import EmbeddingPerfMetrics
from infermux.pipelines.embedding.settings import ModelSettings
from infermux.pipelines.embedding.tokens import Format, PlainFormat, Tokens

#: No more of a text is read.
MAX_CHARACTERS = 1_000_000
#: `on_progress(done, total)` counts texts, and cancels by returning `True`.
OnProgress = Callable[[int, int], object]
# The tokenizer's records are large, so it gets about this many characters at a time.
_CHARACTERS_AT_ONCE = 100_000
_SURROGATE = re.compile("[\ud800-\udfff]")
# RoBERTa and its relatives leave this many of their positions unused.
_UNUSED_POSITIONS = dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), 2)


class EncoderPipeline(Pipeline):
    #: The type of the model's matrices, or `exported` for a file that is run as it is.
    weights: str
    #: The most tokens that the model reads of a text, or of a query and a document together.
    max_tokens: int
    #: The model's own prefixes, by the names that `prompt` takes.
    prompts: Mapping[str, str]

    def __init__(self, request: LoadRequest) -> None:
        started = time.perf_counter()
        super().__init__(request)
        self._settings = settings = ModelSettings.read(request.model)
        graph = described(request) if request.model.format == CHECKPOINT else None
        self.prompts = settings.prompts
        self.max_tokens = settings.window(graph.max_positions if graph else self._positions_of_export())
        self._vocab_size = vocab_size_of(graph.states) if graph else settings.config.get("vocab_size", 2**31)
        tokenizer = settings.open_tokenizer()
        self._format = self._read_format(tokenizer)
        self._tokenizing = threading.Lock()  # It takes many times a text's memory, and every core.
        self._head = self._read_head(graph, tokenizer)
        self._batcher = Batcher(self._load_encoder(request), f"{self.model} on {self.backend}")
        self.weights = self._batcher.encoder.weights
        self._load_time = milliseconds_since(started)

    def close(self) -> None:
        """Wait for the running batch, and free the model. Calls with texts left raise `ClosedError`."""
        self._batcher.close()

    @abstractmethod
    def _read_head(self, graph: EncoderModel | None, tokenizer: tokenizers.Tokenizer) -> Head:
        """An export has no `graph`."""

    def _read_format(self, tokenizer: tokenizers.Tokenizer) -> Format:
        if self._settings.takes_messages:
            return self._settings.template(tokenizer)
        config = self._settings.config
        types = config.get("type_vocab_size", 2 if config.get("model_type") == "bert" else 1)
        inputs = self._settings.tokenizer.get("model_input_names") or ["token_type_ids"]
        return PlainFormat(tokenizer, has_types=types > 1 and "token_type_ids" in inputs)

    def _load_encoder(self, request: LoadRequest) -> Encoder:
        if request.model.format == CHECKPOINT:
            assert request.encoder_loader is not None
            return request.encoder_loader(request)
        classifies = has_architecture(self._settings.config, "ForSequenceClassification")
        return ExportedEncoder(request, classifies=classifies)

    def _positions_of_export(self) -> int | None:
        config = self._settings.config
        positions = config.get("max_position_embeddings")
        return positions and int(positions) - _UNUSED_POSITIONS.get(config.get("model_type", ""), 0)

    def _run(
        self,
        texts: list[str],
        finish: Callable[[Floats], Floats],
        size: int,
        *,
        query: str | None = None,
        prompt: str | None,
        truncate: bool,
        on_progress: OnProgress | None,
    ) -> tuple[Floats, EmbeddingPerfMetrics]:
        """`finish` of the head's rows, which gives `size` values for each text."""
        started = last = time.perf_counter()

        def report(done: int) -> None:
            if on_progress and on_progress(done, len(texts)) is True:
                raise CancelledError(f"on_progress cancelled the call after {done} of {len(texts)} texts.")

        prefix = self._settings.prompt(prompt)
        tokens: list[Tokens] = []
        for run in _runs(texts, len(query or "")):
            report(0)
            tokens += self._tokenize(run, len(tokens), prefix, query, truncate)
        tokenizing = milliseconds_since(started)

        skipped = 0 if self._head.pools_prompt else self._format.prompt_length(prefix)
        pooled = functools.partial(pool, modes=self._head.pooling, skipped=skipped)
        rows, steps, done = np.empty((len(texts), size), np.float32), [], 0
        with closing(self._batcher.run(tokens, pooled)) as parts:
            for part in parts:
                if not np.isfinite(part.rows).all():
                    raise InferenceError(
                        f"{self.model} gave values that are not numbers, on {self.backend}. "
                        "Try weights='float32'."
                    )
                rows[part.indices] = finish(self._head(part.rows))
                steps.append((milliseconds_since(last), part.in_runtime, len(part.indices)))
                report(done := done + len(part.indices))
                last = time.perf_counter()
        metrics = EmbeddingPerfMetrics.of_call(
            steps,
            load_time=self._load_time,
            num_texts=len(texts),
            num_input_tokens=sum(len(text.ids) for text in tokens),
            num_truncated_texts=sum(text.needed > len(text.ids) for text in tokens),
        )
        metrics.raw.tokenization_durations.append(tokenizing)
        return rows, metrics

    def _tokenize(
        self, texts: list[str], first: int, prefix: str, query: str | None, truncate: bool
    ) -> list[Tokens]:
        starts = [text[:MAX_CHARACTERS] for text in texts]
        with self._tokenizing:
            results = self._format.encode(starts, prompt=prefix, query=query, limit=self.max_tokens)
        name = "text" if query is None else "document"
        for index, (text, tokens) in enumerate(zip(texts, results, strict=True), first):
            if not truncate and tokens.needed > self.max_tokens:
                raise TextOverflowError(tokens.needed, self.max_tokens, index, name)
            if not truncate and len(text) > MAX_CHARACTERS:
                problem = f"has over {MAX_CHARACTERS:,} characters. Split it, or set truncate."
            elif not len(tokens.ids):
                problem = f"has no tokens, and {self.model} adds none. Leave it out."
            elif (token := tokens.ids.max()) >= self._vocab_size:
                problem = f"has the token {token}, for which {self.model} has no embedding. Leave it out."
            else:
                continue
            raise BadTextError(problem, index, name)
        return results


def checked_texts(texts: object, name: str) -> list[str]:
    """One text stands for a list of one. `name` is what the caller calls each."""
    if isinstance(texts, str):
        texts = [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping | Set):
        raise InputError(f"The {name}s must be a list of strings, not {texts!r:.60}.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if problem := problem_of(text):
            raise BadTextError(problem, index, name)
    return texts


def problem_of(text: object) -> str | None:
    if not isinstance(text, str):
        return f"is {text!r:.60}, and must be a string."
    if half := _SURROGATE.search(text, 0, MAX_CHARACTERS):
        return f"is not valid Unicode: it has the lone surrogate {half[0]!a}."
    return None


def _runs(texts: list[str], added: int) -> Iterable[list[str]]:
    run: list[str] = []
    characters = 0
    for text in texts:
        run.append(text)
        if (characters := characters + len(text) + added + 1) > _CHARACTERS_AT_ONCE:
            yield run
            run, characters = [], 0
    if run:
        yield run
