"""`/v1/completions`: continue raw text or token ids."""

import collections
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from infermux.contract.protocols import Session, Tokenizer
from infermux.contract.results import Candidate, Chunk
from infermux.server.generating import GenerationBody, Json
from infermux.server.logprobs import MAX_ALTERNATIVES, completion_logprobs


class CompletionBody(GenerationBody):
    prompt: str | list[int]
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(id) is int for id in prompt)):
            return prompt
        raise ValueError("it must be one text or one list of token ids; send a request for each prompt")


class Completion:
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self.body = body
        self._tokenizer = tokenizer
        self._characters: collections.Counter[int] = collections.Counter()

    def session_options(self) -> Json:
        return {}

    def fill(self, session: Session) -> Json:
        if isinstance(prompt := self.body.prompt, str):
            session.add_query_chunk(prompt)
        else:
            session.add_tokens(prompt)
        return {"max_new_tokens": self.body.max_tokens, "logprobs": self.body.logprobs}

    def choice(self, candidate: Candidate | Chunk, offset: int = 0) -> Json:
        logprobs = None
        if self.body.logprobs is not None:
            logprobs = completion_logprobs(self._tokenizer, candidate.logprobs or (), offset)
        return {"text": candidate.text, "logprobs": logprobs, "finish_reason": candidate.finish_reason}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        yield {"index": chunk.index, **self.choice(chunk, self._characters[chunk.index])}
        self._characters[chunk.index] += len(chunk.text)
