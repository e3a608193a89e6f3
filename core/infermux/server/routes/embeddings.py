"""`/v1/embeddings` and `/v1/rerank`"""

import base64
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pydantic_core
from fastapi import Response
from pydantic import Field, field_validator

from infermux.contract.errors import ContextOverflowError
from infermux.contract.protocols import Floats
from infermux.pipelines.embedding import Embedder, Reranker
from infermux.server.bodies import Body, Many
from infermux.server.errors import ApiError
from infermux.server.pipelines import Checkpoint

MAX_TEXTS = 2048
# What a value of a vector takes until it is sent: as a float, and twice as text.
_VALUE_BYTES = {"float": 48, "base64": 16}


class EncoderBody(Body):
    model: str | None = None
    user: str | None = None
    #: Unset, the server's own setting decides.
    truncate: bool | None = None
    prompt: str | None = None

    def reply_bytes(self, model: Any) -> int:
        """The memory that the reply needs beyond that of the request."""
        return 0

    @abstractmethod
    def answer(self, model: Any, checkpoint: Checkpoint, name: str) -> tuple[Response, int]:
        """The reply of the model of that name, and the tokens that it read."""


class EmbeddingsBody(EncoderBody):
    input: Many[str] = Field(min_length=1, max_length=MAX_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    @field_validator("input", mode="before")
    @classmethod
    def _as_texts(cls, given: object) -> object:
        first = given[0] if isinstance(given, list) and given else None
        if type(first[0] if isinstance(first, list) and first else first) is int:
            raise ValueError(
                "it holds token ids, which may be another tokenizer's. Send text. In LangChain, give "
                "OpenAIEmbeddings check_embedding_ctx_length=False"
            )
        return [given] if isinstance(given, str) else given

    def reply_bytes(self, model: Embedder) -> int:
        return len(self.input) * model.size * _VALUE_BYTES[self.encoding_format]

    def answer(self, model: Embedder, checkpoint: Checkpoint, name: str) -> tuple[Response, int]:
        with _naming_overflow("input"):
            result = model.embed(
                self.input,
                prompt=self.prompt,
                dimensions=self.dimensions,
                truncate=bool(self.truncate),
                on_progress=checkpoint,
            )
        tokens = result.metrics.num_input_tokens
        rest = {"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        # Row by row, so that other threads get their turns.
        rows = b",".join(self._entry(index, vector) for index, vector in enumerate(result.vectors))
        return _json(b'{"data":[%b],%b' % (rows, pydantic_core.to_json(rest)[1:])), tokens

    def _entry(self, index: int, vector: Floats) -> bytes:
        is_packed = self.encoding_format == "base64"
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
        return pydantic_core.to_json({"object": "embedding", "index": index, "embedding": values})


class _Document(Body):
    text: str


class RerankBody(EncoderBody):
    query: str
    documents: Many[_Document] = Field(max_length=MAX_TEXTS)
    #: 0 is all of them.
    top_n: int = Field(0, ge=0)
    return_documents: bool = False

    @field_validator("documents", mode="before")
    @classmethod
    def _as_objects(cls, given: object) -> object:
        if not isinstance(given, list) or len(given) > MAX_TEXTS:
            return given
        return [{"text": document} if isinstance(document, str) else document for document in given]

    def answer(self, model: Reranker, checkpoint: Checkpoint, name: str) -> tuple[Response, int]:
        texts = [document.text for document in self.documents]
        with _naming_overflow("documents"):
            ranking = model.rank(
                self.query, texts, prompt=self.prompt, truncate=bool(self.truncate), on_progress=checkpoint
            )
        results = [
            {"index": index, "relevance_score": float(ranking.scores[index])}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in ranking.order[: self.top_n or None]
        ]
        tokens = ranking.metrics.num_input_tokens
        reply = {"id": f"rerank-{uuid.uuid4().hex}", "model": name, "results": results}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return _json(pydantic_core.to_json(reply | {"usage": usage})), tokens


@contextmanager
def _naming_overflow(field: str) -> Iterator[None]:
    try:
        yield
    except ContextOverflowError as error:
        message = f"{error} The server's flag --truncate sets it for every request."
        raise ApiError(
            400, message, code="context_length_exceeded", param=f"{field}[{error.index}]"
        ) from None


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")
