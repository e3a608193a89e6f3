"""`/v1/messages`: Anthropic's protocol."""

from collections.abc import AsyncIterator

import fastapi
from fastapi.responses import JSONResponse

from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Response
from infermux.server.events import Json, event_stream, named_event
from infermux.server.routes.messages_body import MessagesBody
from infermux.server.text.blocks import Block, Blocks, Change
from infermux.server.text.generator import Generator, Streamed
from infermux.server.text.parameters import call_arguments
from infermux.server.text.usage import new_id

# Clients send thoughts back only if they are signed. Nothing here checks a signature.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


async def answer(body: MessagesBody, generator: Generator) -> fastapi.Response:
    request, tokenizer = body.request(), generator.engine.tokenizer
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": generator.visit.model}
    if not body.stream:
        response = await generator.reply(request)
        content = [_content(block) for block in Blocks.of(response, request.max_calls)]
        ending = _ending(response, body, tokenizer)
        return JSONResponse(head | ending | {"content": content, "usage": _usage(response)})

    async def events(streamed: Streamed) -> AsyncIterator[str]:
        blocks, usage = (
            Blocks(request.max_calls),
            {"input_tokens": streamed.prompt_tokens, "output_tokens": 0},
        )
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield named_event("message_start", message=head | empty)
        async for chunk in streamed.chunks:
            yield "".join(map(_event, blocks.changes(chunk)))
            if response := chunk.response:
                yield named_event(
                    "message_delta", delta=_ending(response, body, tokenizer), usage=_usage(response)
                )
        yield named_event("message_stop")

    return event_stream(
        events(await generator.stream(request)),
        lambda error: named_event("error", error=error.for_anthropic["error"]),
    )


async def count_tokens(body: MessagesBody, generator: Generator) -> fastapi.Response:
    return JSONResponse({"input_tokens": len(await generator.prompt_ids(body.request()))})


def _content(block: Block) -> Json:
    match block.kind:
        case "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text,
                "signature": _SIGNATURE if block.pieces else "",
            }
        case "text":
            return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": call_arguments(block.text)}


def _event(change: Change) -> str:
    step, block = change

    def delta(kind: str, field: str, value: str) -> str:
        return named_event("content_block_delta", index=block.index, delta={"type": kind, field: value})

    match step:
        case "start":
            return named_event("content_block_start", index=block.index, content_block=_content(block))
        case "delta":
            return delta(*_DELTAS[block.kind], block.pieces[-1])
    signed = delta("signature_delta", "signature", _SIGNATURE) if block.kind == "reasoning" else ""
    return signed + named_event("content_block_stop", index=block.index)


def _ending(response: Response, body: MessagesBody, tokenizer: Tokenizer) -> Json:
    ids, stop = response.token_ids, None
    if response.finish_reason == "stop" and body.stop and ids and ids[-1] not in tokenizer.eos_ids:
        # The sampled tokens end with the one that completed the stop, which is of 256 characters at most.
        before, tail = (tokenizer.decode(ids[-1024:end], skip_special_tokens=False) for end in (-1, None))
        found = [
            (at, text) for text in body.stop if (at := tail.find(text, max(0, len(before) - len(text)))) >= 0
        ]
        stop = min(found)[1] if found else None
    reason = "stop_sequence" if stop else _STOP_REASONS.get(response.finish_reason, "end_turn")
    return {"stop_reason": reason, "stop_sequence": stop}


def _usage(response: Response) -> Json:
    counts = response.metrics
    return {"input_tokens": counts.num_input_tokens, "output_tokens": counts.num_generated_tokens}
