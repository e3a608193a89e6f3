"""`/v1/chat/completions`: reply to a conversation."""

import json
from collections.abc import Iterator

from infermux.contract.protocols import Session, Tokenizer
from infermux.contract.results import Candidate, Chunk, Message, ToolCall
from infermux.contract.vision import Picture
from infermux.media.images import MAX_PIXELS, read_picture
from infermux.server.chat_body import ChatBody, ChatMessage
from infermux.server.errors import unsupported
from infermux.server.generating import Json
from infermux.server.logprobs import chat_logprobs


class Chat:
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        if body.top_logprobs and not body.logprobs:
            raise unsupported("top_logprobs", "It needs 'logprobs': true.")
        self.body = body
        self._tokenizer = tokenizer
        self._begun: set[int] = set()
        self._pixels = 0

    def session_options(self) -> Json:
        tools = [tool.model_dump(exclude_none=True) for tool in self.body.tools]
        return {"tools": tools or None, "template_kwargs": self.body.chat_template_kwargs}

    def fill(self, session: Session) -> Json:
        body = self.body
        session.add_messages([self._message(message) for message in body.messages])
        return {
            "max_new_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "json_schema": body.response_format.constraint,
            "tool_choice": body.tool_choice,
        }

    def choice(self, candidate: Candidate) -> Json:
        message: Json = {"role": "assistant", "content": candidate.text, "refusal": None}
        if candidate.reasoning:
            message["reasoning_content"] = candidate.reasoning
        if candidate.tool_calls:
            message |= {"content": candidate.text or None, "tool_calls": self._calls(candidate)}
        logprobs = self._logprobs(candidate)
        return {"message": message, "logprobs": logprobs, "finish_reason": candidate.finish_reason}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        index = chunk.index
        if index not in self._begun:
            self._begun.add(index)
            yield _piece(index, {"role": "assistant", "content": ""})
        delta = {"content": chunk.text} if chunk.text else {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if delta or chunk.logprobs:
            yield _piece(index, delta, logprobs=self._logprobs(chunk))
        for position, call in enumerate(self._calls(chunk)):
            yield _piece(index, {"tool_calls": [{"index": position, **call}]})
        if chunk.finish_reason:
            yield _piece(index, {}, finish_reason=chunk.finish_reason)

    def _message(self, given: ChatMessage) -> Message:
        parts = (self._picture(p.image_url.url) if p.image_url else p.text or "" for p in given.content)
        return Message(
            role="system" if given.role == "developer" else given.role,
            content=tuple(parts),
            reasoning=given.reasoning_content or "",
            tool_calls=[
                ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in given.tool_calls
            ],
            tool_call_id=given.tool_call_id,
        )

    def _picture(self, file: bytes) -> Picture:
        """A small body can hold many files that are each huge once decoded."""
        picture = read_picture(file)
        self._pixels += picture.pixels[..., 0].size
        if self._pixels > MAX_PIXELS:
            raise unsupported("messages", f"A request's images may have {MAX_PIXELS:,} pixels together.")
        return picture

    def _calls(self, source: Candidate | Chunk) -> list[Json]:
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in source.tool_calls[: None if self.body.parallel_tool_calls else 1]
        ]

    def _logprobs(self, source: Candidate | Chunk) -> Json | None:
        return chat_logprobs(self._tokenizer, source.logprobs or ()) if self.body.logprobs else None


def _piece(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
