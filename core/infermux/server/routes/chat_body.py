"""The parameters of `/v1/chat/completions`."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from infermux.server.bodies import Body, Echoed, Many, Schema
from infermux.server.errors import unsupported
from infermux.server.text import parameters as shared
from infermux.server.text.bounds import MAX_MESSAGES, MAX_TOOLS
from infermux.server.text.request import Call, TextRequest, Turn


class _Image(Body):
    url: shared.DataUrl
    detail: shared.Detail = "auto"


class _Part(Body):
    type: Literal["text", "image_url", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: _Image | None = None

    @pydantic.model_validator(mode="after")
    def _is_of_its_type(self) -> "_Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type holds '{self.type}' alone")
        return self


class _CalledFunction(Echoed):
    name: str
    arguments: str | Schema = ""


class _ToolCall(Echoed):
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[_Part], shared.text_as("text")] = Field([])
    refusal: str = ""
    tool_calls: Many[_ToolCall] = Field([])
    tool_call_id: str | None = None
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    annotations: Any = None
    parsed: Any = None

    @pydantic.model_validator(mode="after")
    def _suits_its_role(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it needs 'content'")
        return self

    @property
    def turn(self) -> Turn:
        parts = [part.image_url.url if part.image_url else part.text or part.refusal for part in self.content]
        return Turn(
            role="system" if self.role == "developer" else self.role,
            parts=[part for part in (*parts, self.refusal) if part != ""],
            thoughts=[self.reasoning_content],
            calls=[Call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            call_id=self.tool_call_id,
            name=self.name,
        )


class _Tool(Body):
    type: Literal["function"]
    function: shared.Function


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: shared.NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _is_of_its_type(self) -> "_ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("'json_schema' goes with the type 'json_schema', and with no other")
        return self


class ChatBody(shared.ChatOptions):
    messages: Many[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    n: int = Field(1, ge=1, le=shared.MAX_CHOICES)
    stream_options: shared.StreamOptions = shared.StreamOptions()
    max_completion_tokens: shared.TokenLimit = None
    max_tokens: shared.TokenLimit = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=shared.MAX_ALTERNATIVES)
    response_format: _ResponseFormat = _ResponseFormat()
    tools: Many[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: shared.OpenAiToolChoice = shared.ToolChoice()
    parallel_tool_calls: bool = True
    reasoning_effort: shared.Effort | None = None
    verbosity: shared.Verbosity | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Many[Literal["text"]] = Field([])

    # These cannot change a reply.
    prediction: Any = None
    store: Any = None

    def request(self) -> TextRequest:
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "It needs 'logprobs': true.")
        if self.add_generation_prompt is self.continue_final_message:
            raise unsupported("add_generation_prompt", "It is the opposite of 'continue_final_message'.")
        options = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "num_responses": self.n,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "json_schema": shared.constraint(self.response_format.type, self.response_format.json_schema),
            "tool_choice": self.tool_choice.mode,
            "continue_final_message": self.continue_final_message or None,
        }
        return TextRequest(
            turns=[message.turn for message in self.messages],
            tools=self.tool_choice.tools([tool.function for tool in self.tools]),
            template_kwargs=self.template_kwargs(self.reasoning_effort, self.verbosity),
            options=self.sampling | self.thinking_options(self.reasoning_effort) | options,
            max_calls=None if self.parallel_tool_calls else 1,
        )
