"""`/v1/responses`: OpenAI's Responses API."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import fastapi

from infermux.contract.results import Chunk, Response
from infermux.server.errors import ApiError
from infermux.server.events import Json, event_stream, named_event
from infermux.server.routes.responses_body import Reference, ResponsesBody
from infermux.server.routes.responses_store import Store, Stored
from infermux.server.text.blocks import Block, Blocks, Change
from infermux.server.text.generator import Generator
from infermux.server.text.logprobs import chat_logprobs, without_end
from infermux.server.text.parameters import call_arguments
from infermux.server.text.request import Call, TextRequest, Turn, as_text
from infermux.server.text.usage import new_id

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


async def answer(body: ResponsesBody, generator: Generator, store: Store) -> fastapi.Response:
    items = await _conversation(body, store)
    request = body.request(items)
    writer = _Writer(body, request, generator, store, items)
    if body.stream:
        return event_stream(writer.events((await generator.stream(request)).chunks), writer.failure)
    response = await generator.reply(request)
    list(writer.blocks.changes(response))
    _, content = await writer.finish(response)
    return fastapi.Response(content, media_type="application/json")


async def retrieve(store: Store, id: str) -> fastapi.Response:
    if (stored := await store.get(id)) is None:
        raise _gone("response", id)
    return fastapi.Response(stored.body, media_type="application/json")


async def delete(store: Store, id: str) -> Json:
    if not await store.remove(id):
        raise _gone("response", id)
    return {"id": id, "object": "response", "deleted": True}


async def _conversation(body: ResponsesBody, store: Store) -> list[Turn]:
    earlier = []
    if id := body.previous_response_id:
        if (previous := await store.get(id)) is None:
            raise _gone("response", id, "previous_response_id", "previous_response_not_found")
        earlier = previous.turns
    ids = [item.id for item in body.input if isinstance(item, Reference)]
    found = await store.items(ids) if ids else {}
    if missing := [id for id in ids if id not in found]:
        raise _gone("item", missing[0], "input")
    return earlier + [found[item.id] if isinstance(item, Reference) else item.turn for item in body.input]


def _gone(kind: str, id: str, param: str | None = None, code: str = "not_found") -> ApiError:
    message = (
        f"The {kind} {id!r:.80} is not stored. Only the latest are, within --max-stored-bytes and until the "
        "server ends. Send the whole conversation."
    )
    return ApiError(404, message, code=code, param=param)


class _Writer:
    def __init__(
        self,
        body: ResponsesBody,
        request: TextRequest,
        generator: Generator,
        store: Store,
        items: Sequence[Turn],
    ) -> None:
        self.blocks = Blocks(request.max_calls)
        self._body, self._generator, self._store, self._items = body, generator, store, items
        self._id = new_id("")
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []
        self._is_cut = False
        self._head = _heading(body, request) | {"id": f"resp_{self._id}", "model": generator.visit.model}

    async def events(self, chunks: AsyncIterator[Chunk]) -> AsyncIterator[str]:
        yield "".join(self._event(name, response=self._head) for name in ("created", "in_progress"))
        async for chunk in chunks:
            self._logprobs += (logprobs := self._layout(chunk))
            self._is_cut = chunk.finish_reason == "length"
            yield "".join(
                text for change in self.blocks.changes(chunk) for text in self._told(change, logprobs)
            )
            if chunk.response is not None:
                whole, _ = await self.finish(chunk.response)
                yield self._event(whole["status"], response=whole)

    def failure(self, error: ApiError) -> str:
        message = error.body["error"]["message"]
        problem = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": message}
        failed = self._head | {"status": "failed", "error": problem}
        # The `openai` client raises for an event that has `error`.
        told = named_event("error", sequence_number=next(self._numbers), param=None, **problem, **error.body)
        return told + self._event("failed", response=failed)

    async def finish(self, response: Response) -> tuple[Json, bytes]:
        """The response and its JSON. It is stored before the client can know its end."""

        def build() -> tuple[Json, Stored, int]:
            self._logprobs, self._is_cut = self._layout(response), response.finish_reason == "length"
            whole = self._head | {
                "status": "incomplete" if self._is_cut else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
                "output": [self._item(block, is_done=True) for block in self.blocks.all],
                "usage": _usage(response),
            }
            output = {self._item_id(block): _turn(block) for block in self.blocks.all}
            stored = Stored(body=as_text(whole).encode(), input=self._items, output=output)
            return whole, stored, stored.measure()

        whole, stored, size = await self._generator.sessions.run(build)
        if self._body.store:
            await self._store.add(whole["id"], stored, size)
        return whole, stored.body

    def _told(self, change: Change, logprobs: list[Json]) -> Iterator[str]:
        step, block = change
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        has_part, name = block.kind != "call", _EVENTS[block.kind]
        place |= {"content_index": 0} if has_part else {}
        if step == "start":
            yield self._event(
                "output_item.added", output_index=block.index, item=self._item(block, is_done=False)
            )
            if has_part:
                yield self._event("content_part.added", **place, part=self._part(block, []))
        elif step == "delta":
            more = {"logprobs": logprobs} if block.kind == "text" else {}
            yield self._event(f"{name}.delta", **place, delta=block.pieces[-1], **more)
        else:
            whole: Json = {"text": block.text} if has_part else {"arguments": block.text, "name": block.name}
            whole |= {"logprobs": self._logprobs} if block.kind == "text" else {}
            yield self._event(f"{name}.done", **place, **whole)
            if has_part:
                yield self._event("content_part.done", **place, part=self._part(block, self._logprobs))
            yield self._event(
                "output_item.done", output_index=block.index, item=self._item(block, is_done=True)
            )

    def _event(self, name: str, /, **fields: object) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _item(self, block: Block, *, is_done: bool) -> Json:
        is_broken = block.kind == "call" and call_arguments(block.text) == {"arguments": block.text}
        status = "incomplete" if is_broken or (self._is_cut and block is self.blocks.all[-1]) else "completed"
        item: Json = {"id": self._item_id(block), "status": status if is_done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [self._part(block, self._logprobs)] if is_done else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _part(self, block: Block, logprobs: list[Json]) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:x}"

    def _layout(self, source: Chunk | Response) -> list[Json]:
        tokenizer = self._generator.engine.tokenizer
        return chat_logprobs(tokenizer, without_end(tokenizer, source.logprobs))


def _heading(body: ResponsesBody, request: TextRequest) -> Json:
    """A response repeats its request's parameters."""
    mode = body.tool_choice.mode or "auto"
    repeated = {
        "instructions",
        "max_output_tokens",
        "metadata",
        "parallel_tool_calls",
        "previous_response_id",
    }
    repeated |= {"store", "temperature", "top_p", "truncation"}
    return {name: getattr(body, name) for name in repeated} | {
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": _format(body)},
        "tools": [
            {"type": "function", "parameters": None, "strict": False} | t["function"] for t in request.tools
        ],
        "tool_choice": mode if mode in ("auto", "none", "required") else {"type": "function", "name": mode},
    }


def _format(body: ResponsesBody) -> Json:
    format = body.text.format
    schema = {"name": format.name or "reply", "schema": format.json_schema, "strict": True}
    return {"type": format.type} | (schema if format.type == "json_schema" else {})


def _turn(block: Block) -> Turn:
    match block.kind:
        case "reasoning":
            return Turn(role="assistant", thoughts=[block.text])
        case "text":
            return Turn(role="assistant", parts=[block.text])
    call = Call(block.call_id, block.name, block.text)
    return Turn(role="assistant", calls=[call])


def _usage(response: Response) -> Json:
    counts = response.metrics
    return {
        "input_tokens": counts.num_input_tokens,
        "input_tokens_details": {"cached_tokens": counts.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": counts.num_generated_tokens,
        "output_tokens_details": {"reasoning_tokens": response.num_reasoning_tokens},
        "total_tokens": counts.num_input_tokens + counts.num_generated_tokens,
    }
