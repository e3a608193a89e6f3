"""`/v1/chat/completions`: reply to a conversation."""

from collections.abc import AsyncIterator, Iterator

import attrs
import fastapi
from fastapi.responses import JSONResponse

from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Candidate, Chunk, Response
from infermux.server.events import DONE, Json, event, event_stream
from infermux.server.routes.chat_body import ChatBody
from infermux.server.text.calls import CallPiece, CallPieces
from infermux.server.text.generator import Generator
from infermux.server.text.logprobs import chat_logprobs, without_end
from infermux.server.text.usage import heading, usage


async def answer(body: ChatBody, generator: Generator) -> fastapi.Response:
    request = body.request()
    writer = _Writer(body, generator.engine.tokenizer, generator.visit.model, request.max_calls)
    if body.stream:
        return event_stream(writer.events((await generator.stream(request)).chunks))
    response = await generator.reply(request)
    return await generator.sessions.run(lambda: JSONResponse(writer.whole(response)))


@attrs.define
class _Writer:
    _body: ChatBody
    _tokenizer: Tokenizer
    _model: str
    _max_calls: int | None
    #: Of each choice that has begun to stream.
    _calls: dict[int, CallPieces] = attrs.Factory(dict)

    def whole(self, response: Response) -> Json:
        choices = [{"index": i, **self._choice(candidate)} for i, candidate in enumerate(response.candidates)]
        head = heading("chatcmpl-", "chat.completion", self._model)
        return head | {"choices": choices, "usage": usage([response])}

    async def events(self, chunks: AsyncIterator[Chunk]) -> AsyncIterator[str]:
        wants_usage = self._body.stream_options.include_usage
        head = heading("chatcmpl-", "chat.completion.chunk", self._model) | (
            {"usage": None} if wants_usage else {}
        )
        async for chunk in chunks:
            yield "".join(event(head | {"choices": [piece]}) for piece in self._pieces(chunk))
            if chunk.response is not None and wants_usage:
                yield event(head | {"choices": [], "usage": usage([chunk.response])})
        yield DONE

    def _choice(self, candidate: Candidate) -> Json:
        message: Json = {"role": "assistant", "content": candidate.text, "refusal": None}
        if candidate.reasoning:
            message["reasoning_content"] = candidate.reasoning
        if calls := [_call(piece) for piece in CallPieces(self._max_calls).of(candidate)]:
            message |= {"content": candidate.text or None, "tool_calls": calls}
        logprobs = self._logprobs(candidate)
        return {"message": message, "logprobs": logprobs, "finish_reason": candidate.finish_reason}

    def _pieces(self, chunk: Chunk) -> Iterator[Json]:
        index = chunk.index
        if index not in self._calls:
            self._calls[index] = CallPieces(self._max_calls)
            yield _piece(index, {"role": "assistant", "content": ""})
        delta = {"content": chunk.text} if chunk.text else {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if delta or chunk.logprobs:
            yield _piece(index, delta, logprobs=self._logprobs(chunk))
        for piece in self._calls[index].of(chunk):
            yield _piece(index, {"tool_calls": [{"index": piece.position, **_call(piece)}]})
        if chunk.finish_reason:
            yield _piece(index, {}, finish_reason=chunk.finish_reason)

    def _logprobs(self, source: Candidate | Chunk) -> Json | None:
        if not self._body.logprobs:
            return None
        content = chat_logprobs(self._tokenizer, without_end(self._tokenizer, source.logprobs))
        return {"content": content, "refusal": None}


def _call(piece: CallPiece) -> Json:
    if not piece.is_first:
        return {"function": {"arguments": piece.arguments}}
    return {
        "id": piece.id,
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }


def _piece(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
