"""The parameters of `/v1/chat/completions`."""

import base64
import re
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from infermux.server.bodies import Body, Schema
from infermux.server.generating import GenerationBody
from infermux.server.logprobs import MAX_ALTERNATIVES

MAX_MESSAGES = 1024
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def _image_bytes(url: object) -> bytes:
    """The only way in for an image, so that no request names a file or an address."""
    if not (isinstance(url, str) and (prefix := _DATA_URL.match(url))):
        raise ValueError("it must be a data URL (data:image/png;base64,...); the server fetches nothing")
    return base64.b64decode("".join(url[prefix.end() :].split()), validate=True)


class _Image(Body):
    url: Annotated[bytes, BeforeValidator(_image_bytes)]
    detail: Literal["auto", "high"] = "auto"


class _Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _Image | None = None
    prompt_cache_breakpoint: Any = None

    @pydantic.model_validator(mode="after")
    def _is_of_its_type(self) -> "_Part":
        if self.model_fields_set - {"type", "prompt_cache_breakpoint"} != {self.type}:
            raise ValueError(f"a part of this type holds '{self.type}' alone")
        return self


class _CalledFunction(Body):
    model_config = ConfigDict(extra="ignore")  # Clients send back what they parsed from a reply.
    name: str
    arguments: Annotated[pydantic.Json[Schema], BeforeValidator(lambda text: text or "{}")]


class _ToolCall(Body):
    model_config = ConfigDict(extra="ignore")
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts)] = Field([])
    tool_calls: list[_ToolCall] = Field([])
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    annotations: Any = None
    parsed: Any = None

    @pydantic.model_validator(mode="after")
    def _suits_its_role(self) -> "ChatMessage":
        if self.name is not None and self.role != "tool":  # There it only repeats the call's.
            raise ValueError("'name' is not supported; put it in the content")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it needs 'content'")
        return self


class _Function(Body):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _Tool(Body):
    type: Literal["function"]
    function: _Function


class _NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: Schema = Field({}, alias="schema")
    strict: bool | None = None


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _is_of_its_type(self) -> "_ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("'json_schema' goes with the type 'json_schema', and with no other")
        return self

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


def _choice_name(choice: object) -> object:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError("""it must be auto, none, required or {"type": "function", "function": {"name": ...}}""")


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    response_format: _ResponseFormat = _ResponseFormat()
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Annotated[str | None, BeforeValidator(_choice_name)] = None
    parallel_tool_calls: bool = True
    #: Only switches: text would reach the template with its control tokens intact.
    chat_template_kwargs: dict[str, bool] | None = None
    modalities: list[Literal["text"]] = Field([])
    verbosity: Literal["medium"] = "medium"

    # These cannot change a reply.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
