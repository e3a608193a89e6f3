"""Between a history and the records of its file."""

import base64

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.errors import SessionFileError
from infermux.contract.results import Message, ToolCall
from infermux.contract.vision import Picture
from infermux.engine.history.chat import ChatHistory
from infermux.engine.history.raw import History, RawHistory
from infermux.engine.history.saved.format import SavedCall, SavedHistory, SavedMessage, SavedPart, SavedReply
from infermux.engine.history.text import TextHistory
from infermux.engine.history.turns import Generated, Turn
from infermux.media.images import encode_picture, read_picture


def saved_history(history: History) -> SavedHistory:
    saved = SavedHistory(token_ids=history.ids, settled=history.settled)
    if isinstance(history, ChatHistory):
        messages = [_saved_turn(turn, history.spans.get(index)) for index, turn in enumerate(history.turns)]
        return attrs.evolve(saved, messages=messages, tools=list(map(dict, history.tools)), lead=history.lead)
    if isinstance(history, TextHistory):
        prompt = history.prompt
        messages = [_saved_message(message) for message in prompt.messages]
        return attrs.evolve(saved, messages=messages, text=prompt.text or prompt.reply)
    assert isinstance(history, RawHistory)
    return attrs.evolve(
        saved,
        text=history.tail,
        text_start=history.tail_start,
        replies=list(history.replies),
        is_open=history.is_open,
    )


def restored_history(empty: History, saved: SavedHistory) -> History:
    if isinstance(empty, ChatHistory):
        return _restored_chat(empty, saved)
    if isinstance(empty, TextHistory):
        messages = tuple(map(_message, saved.messages))
        prompt = Prompt(messages=messages, reply=saved.text) if messages else Prompt(text=saved.text)
        return attrs.evolve(empty.with_prompt(prompt), settled=saved.settled)
    assert isinstance(empty, RawHistory)
    if saved.is_open and not saved.replies:
        raise SessionFileError("The saved session is damaged: its last reply is open, but it has no reply.")
    return attrs.evolve(
        empty,
        ids=saved.token_ids,
        settled=saved.settled,
        tail=saved.text,
        tail_start=saved.text_start,
        replies=tuple(saved.replies),
        is_open=saved.is_open,
    )


def _restored_chat(empty: ChatHistory, saved: SavedHistory) -> ChatHistory:
    history = attrs.evolve(empty, tools=tuple(saved.tools), ids=saved.token_ids, settled=saved.settled)
    markers, turns = history.markup().controls, []
    spans: dict[int, tuple[int, int]] = {}
    for index, message in enumerate(saved.messages):
        generated = None
        if reply := message.generated:
            generated = Generated(
                text=reply.text, ids=tuple(reply.token_ids), lead=reply.lead, is_open=reply.is_open
            )
            spans |= {index: reply.span} if reply.span else {}
        turns.append(Turn.of(empty.tokenizer, _message(message), generated, markers))
    history = attrs.evolve(history, turns=tuple(turns), spans=spans, lead=saved.lead)
    if history.pictures:  # This engine may cut them into other tiles.
        fresh = history.with_template(history.template)
        return history if fresh.image_positions == history.image_positions else fresh
    return history


def _saved_turn(turn: Turn, span: tuple[int, int] | None) -> SavedMessage:
    saved, made = _saved_message(turn.message), turn.generated
    if made is None:
        return saved
    reply = SavedReply(
        text=made.text, token_ids=list(made.ids), lead=made.lead, is_open=made.is_open, span=span
    )
    return attrs.evolve(saved, generated=reply)


def _saved_message(message: Message) -> SavedMessage:
    return SavedMessage(
        role=message.role,
        content=[
            SavedPart(text=part)
            if isinstance(part, str)
            else SavedPart(image=base64.b64encode(encode_picture(part)).decode())
            for part in message.parts
        ],
        reasoning=message.reasoning,
        tool_calls=[SavedCall(id=c.id, name=c.name, arguments=c.arguments) for c in message.tool_calls],
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _message(saved: SavedMessage) -> Message:
    parts: list[str | Picture] = [
        read_picture(base64.b64decode(part.image)) if part.image else part.text or ""
        for part in saved.content
    ]
    return Message(
        role=saved.role,
        content=parts[0] if len(parts) == 1 and isinstance(parts[0], str) else tuple(parts),
        reasoning=saved.reasoning,
        tool_calls=[ToolCall(id=c.id, name=c.name, arguments=c.arguments) for c in saved.tool_calls],
        tool_call_id=saved.tool_call_id,
        name=saved.name,
    )
