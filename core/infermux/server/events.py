"""Streamed replies."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi.responses import StreamingResponse

from infermux.server.errors import ApiError, as_api_error

T = TypeVar("T")
Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def event(content: Json) -> str:
    return f"data: {_encode(content)}\n\n"


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\n{event({'type': name, **fields})}"


async def begun(items: AsyncIterator[T]) -> AsyncIterator[T]:
    """`items`, once the first is there. Until then, a failure can still have its own status."""
    first = await anext(items)

    async def all_items() -> AsyncIterator[T]:
        yield first
        async for item in items:
            yield item

    return all_items()


def event_stream(
    events: AsyncIterator[str], on_error: Callable[[ApiError], str] = lambda error: event(error.body)
) -> StreamingResponse:
    """Server-sent events. A failure ends them with the event that `on_error` gives."""

    async def guarded() -> AsyncIterator[str]:
        try:
            async for text in events:
                if text:
                    yield text
        except Exception as error:
            yield on_error(as_api_error(error))

    return StreamingResponse(guarded(), headers=UNBUFFERED, media_type="text/event-stream")
