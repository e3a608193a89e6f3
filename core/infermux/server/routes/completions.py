"""`/v1/completions`: continue or score raw texts or token ids."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

import attrs
import fastapi
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, PlainValidator

from infermux.contract.errors import InputError
from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Candidate, Chunk, Response, TokenLogprob
from infermux.server.errors import unsupported
from infermux.server.events import DONE, Json, begun, event, event_stream
from infermux.server.text import parameters as shared
from infermux.server.text.bounds import MAX_LOGPROBS
from infermux.server.text.generator import Generator
from infermux.server.text.logprobs import completion_logprobs, without_end
from infermux.server.text.request import TextRequest
from infermux.server.text.usage import heading, usage

MAX_PROMPTS = 256
_Prompt = str | list[int]


def _prompts(given: object) -> list[_Prompt]:
    def is_prompt(value: object) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

    prompts = [given] if is_prompt(given) else given
    if isinstance(prompts, list) and len(prompts) <= MAX_PROMPTS and all(map(is_prompt, prompts)):
        return prompts
    raise ValueError(f"it must be a text, a list of token ids, or a list of up to {MAX_PROMPTS} of those")


class CompletionBody(shared.TextBody):
    prompt: Annotated[list[_Prompt], PlainValidator(_prompts, json_schema_input_type=_Prompt | list[_Prompt])]
    n: int = Field(1, ge=1, le=shared.MAX_CHOICES)
    stream_options: shared.StreamOptions = shared.StreamOptions()
    max_tokens: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(lambda n: 2**31 if n == -1 else n)] = 16
    logprobs: int | None = Field(None, ge=0, le=shared.MAX_ALTERNATIVES)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


async def answer(body: CompletionBody, generator: Generator) -> fastapi.Response:
    job = _Job(body, generator)
    head = heading("cmpl-", "text_completion", generator.visit.model)
    if not body.stream:
        pieces = [piece async for piece in job.pieces()]
        return await generator.sessions.run(
            lambda: JSONResponse(head | {"choices": _joined(pieces), "usage": job.usage})
        )

    async def events(pieces: AsyncIterator[Json]) -> AsyncIterator[str]:
        wants_usage = body.stream_options.include_usage
        async for piece in pieces:
            yield event(head | ({"usage": None} if wants_usage else {}) | {"choices": [piece]})
        yield (event(head | {"choices": [], "usage": job.usage}) if wants_usage else "") + DONE

    return event_stream(events(await begun(job.pieces())))


@attrs.define
class _Job:
    """Choice `i` of prompt `p` has the index `p * n + i`."""

    _body: CompletionBody
    _generator: Generator
    _responses: list[Response] = attrs.Factory(list)
    _unanswered_tokens: int = 0
    _scored_tokens: int = 0
    #: The characters of each choice so far.
    _offsets: dict[int, int] = attrs.Factory(dict)

    @property
    def usage(self) -> Json:
        return usage(self._responses, self._unanswered_tokens)

    async def pieces(self) -> AsyncIterator[Json]:
        """The prompts share the engine's steps, and leave half of the sessions to other requests."""
        prompts = self._body.prompt
        pending, ready = iter(enumerate(prompts)), asyncio.Queue[Json | Exception | None](1)

        async def work() -> None:
            try:
                for number, prompt in pending:
                    async for piece in self._pieces(number * self._body.n, prompt):
                        await ready.put(piece)
                await ready.put(None)
            except Exception as error:
                await ready.put(error)

        running = min(len(prompts), max(1, self._generator.sessions.limit // 2))
        for _ in range(running):
            self._generator.visit.cleanup.callback(asyncio.create_task(work()).cancel)
        while running:
            if isinstance(piece := await ready.get(), Exception):
                raise piece
            if piece is None:
                running -= 1
            else:
                yield piece

    async def _pieces(self, first: int, prompt: _Prompt) -> AsyncIterator[Json]:
        body, generator = self._body, self._generator
        options = {"max_new_tokens": body.max_tokens, "logprobs": body.logprobs, "num_responses": body.n}
        request = TextRequest(prompt=prompt, options=body.sampling | options, siblings=len(body.prompt))
        if body.echo or not body.max_tokens:
            if not (ids := await generator.prompt_ids(request)):
                raise InputError("The prompt is empty.")
            echo = await self._echo(prompt, ids) if body.echo else self._piece(first, "", [])
            for index in range(first, first + body.n):
                self._offsets[index] = len(echo["text"])
                yield echo | {"index": index, "finish_reason": None if body.max_tokens else "length"}
            if not body.max_tokens:
                self._unanswered_tokens += len(ids)
                generator.sessions.metrics.record_tokens(generator.visit, prompt=len(ids))
                return
        if body.stream:
            async for chunk in (await generator.stream(request)).chunks:
                self._responses += [chunk.response] if chunk.response else []
                yield self._generated(first + chunk.index, chunk)
        else:
            self._responses.append(response := await generator.reply(request))
            for index, candidate in enumerate(response.candidates, first):
                yield await generator.sessions.run(functools.partial(self._generated, index, candidate))

    async def _echo(self, prompt: _Prompt, ids: list[int]) -> Json:
        body, tokenizer = self._body, self._generator.engine.tokenizer
        text = prompt if isinstance(prompt, str) else tokenizer.decode(ids, skip_special_tokens=False)
        self._generator.visit.hold(len(text) * body.n)
        if body.logprobs is None:
            return {"text": text, "logprobs": None}
        self._scored_tokens += len(ids)
        if self._scored_tokens * (body.logprobs + 1) * body.n > MAX_LOGPROBS:
            raise unsupported("logprobs", f"A request may ask for {MAX_LOGPROBS:,} log-probabilities.")
        scored = [TokenLogprob(token_id=ids[0], logprob=0, top=[])]
        scored += await self._generator.score(ids, body.logprobs)
        # The begin token that a model puts before a text takes up none of it.
        is_added = isinstance(prompt, str) and not prompt.startswith(begin := _begin_text(tokenizer, ids))
        offset = -len(begin) if is_added else 0
        logprobs = await self._generator.sessions.run(lambda: completion_logprobs(tokenizer, scored, offset))
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        logprobs["text_offset"][0] = 0
        return {"text": text, "logprobs": logprobs}

    def _generated(self, index: int, source: Candidate | Chunk) -> Json:
        # Scoring clients cut off as many tokens as they asked for, so for them an end token must count.
        tokenizer = self._generator.engine.tokenizer
        logprobs = source.logprobs or () if self._body.echo else without_end(tokenizer, source.logprobs)
        return self._piece(index, source.text, logprobs) | {"finish_reason": source.finish_reason}

    def _piece(self, index: int, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        offset, layout = self._offsets.get(index, 0), None
        self._offsets[index] = offset + len(text)
        if self._body.logprobs is not None:
            layout = completion_logprobs(self._generator.engine.tokenizer, logprobs, offset)
        return {"index": index, "text": text, "logprobs": layout}


def _begin_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.token_bytes(ids[0]).decode() if ids[0] == tokenizer.bos_id else ""


def _joined(pieces: Sequence[Json]) -> list[Json]:
    choices: dict[int, Json] = {}
    for piece in pieces:
        if echo := choices.get(piece["index"]):
            logprobs = echo["logprobs"] and {k: v + piece["logprobs"][k] for k, v in echo["logprobs"].items()}
            piece |= {"text": echo["text"] + piece["text"], "logprobs": logprobs}
        choices[piece["index"]] = piece
    return [choices[index] for index in sorted(choices)]
