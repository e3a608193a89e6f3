"""Turns a history into the query that computes it."""

import bisect
import itertools

from infermux.contract.errors import InputError
from infermux.engine.history.chat import ChatHistory
from infermux.engine.history.raw import History
from infermux.engine.worker.memory import Memory
from infermux.engine.worker.queries import ImageRow, Key, Query, Slot

# More input may change a prompt's last tokens: those of an unfinished word, or the start of the reply.
_UNSETTLED_TOKENS = 16
# Inside a long text there is no telling where another prompt will part from it.
_BOOKMARK_STRIDE = 512


def prompt_query(history: History, slot: Slot, memory: Memory) -> Query:
    query = Query(slot, list(history.ids), is_prompt=True)
    if isinstance(history, ChatHistory) and (pictures := history.pictures):
        query.pictures = {picture.digest: picture for picture in pictures}
        _place_pictures(history, query.ids)
    if memory.snapshot_bytes:
        length, edges = len(history.ids), _turn_edges(history)
        after_first_message = edges[1:2]
        inside = [*range(0, length, _BOOKMARK_STRIDE), *edges] if memory.is_recurrent else after_first_message
        query.bookmarks = [*inside, length - _UNSETTLED_TOKENS]
    return query


def _place_pictures(history: ChatHistory, keys: list[Key]) -> None:
    vision, rows = history.template.vision, []
    assert vision is not None
    for picture in history.pictures:
        count = history.tokenizer.encode(vision.text_for(picture)).count(vision.token_id)
        rows += [ImageRow(picture.digest, index, vision.token_id) for index in range(count)]
    positions = history.image_positions
    if len(positions) != len(rows):
        raise InputError(f"The prompt has {len(positions)} image tokens, and its images {len(rows)}.")
    for position, row in zip(positions, rows, strict=True):
        keys[position] = row


def _turn_edges(history: History) -> list[int]:
    """The lengths just before the start and the end of each message's text, but for the replies'."""
    if not (messages := history.messages):
        return []
    spellings = {token: history.tokenizer.token_bytes(token) for token in set(history.ids)}
    pieces = list(map(spellings.__getitem__, history.ids))
    text, ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
    offsets, cursor = [], 0
    for message in messages:
        for part in message.parts:
            content = part.strip().encode(errors="replace") if isinstance(part, str) else b""
            if content and (start := text.find(content, cursor)) >= 0:
                if message.role != "assistant":
                    offsets += [start, start + len(content)]
                if message.role != "system":  # Some templates move that one.
                    cursor = start + len(content)
    return [bisect.bisect_right(ends, offset) - 1 for offset in offsets]
