"""Sound requests for every route, each changed in a few places, get no 5xx."""

import base64
import copy
import io
import json
from urllib.parse import quote

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import soundfile
from PIL import Image
from servers import data_url

from infermux.server.app import create_app
from infermux.server.page.markdown import MarkdownBody
from infermux.server.routes.chat_body import ChatBody
from infermux.server.routes.completions import CompletionBody
from infermux.server.routes.embeddings import EmbeddingsBody, RerankBody
from infermux.server.routes.images import ImagesBody
from infermux.server.routes.messages_body import MessagesBody
from infermux.server.routes.responses_body import ResponsesBody
from infermux.server.routes.speech import SpeechBody
from infermux.server.routes.transcriptions import TranscriptionBody
from infermux.server.served import Served
from infermux.server.settings import ServerSettings

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 2}}, "required": ["a"]}
TEXT = {"type": "text", "text": "a"}
FUNCTION = {"name": "f", "description": "a", "parameters": SCHEMA, "strict": False}
CALL = {"name": "f", "arguments": '{"a": "b"}'}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "a"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "max_tokens": 2,
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [TEXT | {"type": "input_text"}]},
        {"type": "reasoning", "summary": [TEXT | {"type": "summary_text"}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 2,
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": "b"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "max_tokens": 2,
}
BODIES = {
    "/v1/chat/completions": (ChatBody, CHAT),
    "/v1/completions": (
        CompletionBody,
        {"prompt": ["a", [70, 71]], "echo": True, "logprobs": 1, "max_tokens": 2},
    ),
    "/v1/responses": (ResponsesBody, RESPONSES),
    "/v1/messages": (MessagesBody, MESSAGES),
    "/v1/messages/count_tokens": (MessagesBody, MESSAGES),
    "/page/markdown": (MarkdownBody, {"text": "# a"}),
    "/v1/embeddings": (EmbeddingsBody, {"input": ["a", "b"], "dimensions": 2}),
    "/v1/rerank": (RerankBody, {"query": "a", "documents": ["a", {"text": "b"}], "top_n": 1}),
    "/v1/audio/speech": (SpeechBody, {"input": "a"}),
    "/v1/images/generations": (ImagesBody, {"prompt": "a", "size": "16x16", "steps": 1}),
    "/v1/audio/transcriptions": (TranscriptionBody, {"response_format": "verbose_json"}),
}
ROUTES = sorted(
    (method, route.path)
    for route in create_app(Served(), ServerSettings()).routes
    for method in route.methods
)


def files():
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "PNG")
    soundfile.write(sound := io.BytesIO(), np.sin(np.arange(1600)), 16_000, format="WAV")
    return image.getvalue(), sound.getvalue()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


IMAGE, SOUND = files()
_WORDS = [
    "system",
    "assistant",
    "tool",
    "auto",
    "none",
    "required",
    "high",
    "image",
    "<|im_end|>",
    "\0",
    "(",
    "#",
]
_IMAGES = [
    {"type": "image_url", "image_url": {"url": data_url(IMAGE)}},
    {"type": "image", "source": {"type": "base64", "data": base64.b64encode(IMAGE).decode()}},
]
_PIECES = [parent[key] for _, body in BODIES.values() for parent, key in places(body)]
_SCALARS = st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.one_of(
    _SCALARS,
    st.sampled_from([*_WORDS, *_IMAGES, *_PIECES]).map(copy.deepcopy),
    st.recursive(
        _SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
    ),
)


@st.composite
def changed(draw, kind, sound):
    body = json.loads(json.dumps(sound))
    if "stream" in kind.model_fields and draw(st.booleans()):
        body["stream"] = True
    for _ in range(draw(st.integers(1, 2))):
        choices = draw(st.sampled_from([list(places(body)), [(body, name) for name in kind.model_fields]]))
        parent, key = draw(st.sampled_from(choices))
        parent[key] = draw(VALUES)
    return body


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_no_request_is_the_servers_fault(server, method, path):
    @hypothesis.settings(
        max_examples=150 if method == "POST" else 10, derandomize=True, deadline=None, database=None
    )
    @hypothesis.given(st.data())
    def check(data):
        if method != "POST":
            start, *parameter = path.split("{")
            reply = server.http.request(method, start + (quote(data.draw(st.text())) if parameter else ""))
        elif (body := data.draw(changed(*BODIES[path]))) and "transcriptions" in path:
            file = SOUND[: data.draw(st.none() | st.integers(0, 60))]
            reply = server.http.post(path, data={k: str(v) for k, v in body.items()}, files={"file": file})
        else:
            reply = server.http.post(path, content=json.dumps(body))
        assert reply.status_code < 500
        assert b'"server_error"' not in reply.content and b'"api_error"' not in reply.content

    check()
