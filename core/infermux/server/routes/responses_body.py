"""The parameters of `/v1/responses`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from infermux.server.bodies import Body, Echoed, Many, Schema, Table
from infermux.server.text import parameters as shared
from infermux.server.text.bounds import MAX_MESSAGES, MAX_TOOLS
from infermux.server.text.request import Call, TextRequest, Turn, replies_joined

_LOGPROBS = "message.output_text.logprobs"


class _Text(Echoed):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=pydantic.AliasChoices("text", "refusal"))


class _Image(Body):
    type: Literal["input_image"]
    image_url: shared.DataUrl
    detail: shared.Detail = "auto"


_Parts = Annotated[Many[Annotated[_Text | _Image, Field(discriminator="type")]], shared.text_as("input_text")]


def _contents(parts: Sequence[_Text | _Image]) -> list[str | bytes]:
    return [part.text if isinstance(part, _Text) else part.image_url for part in parts]


class _Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    @property
    def turn(self) -> Turn:
        return Turn(role="system" if self.role == "developer" else self.role, parts=_contents(self.content))


class _Reasoning(Echoed):
    type: Literal["reasoning"]
    content: Many[_Text] = Field([])
    summary: Many[_Text] = Field([])

    @property
    def turn(self) -> Turn:
        return Turn(role="assistant", thoughts=[part.text for part in self.content or self.summary])


class _Call(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str | Schema = ""

    @property
    def turn(self) -> Turn:
        return Turn(role="assistant", calls=[Call(self.call_id, self.name, self.arguments)])


class _CallOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts

    @property
    def turn(self) -> Turn:
        return Turn(role="tool", parts=_contents(self.output), call_id=self.call_id)


class Reference(Body):
    """To an item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
_Items = Annotated[
    Many[_Item],
    Field(max_length=MAX_MESSAGES),
    BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
]


class _Tool(shared.Function):
    type: Literal["function"]
    defer_loading: bool = False  # Every tool is shown at once.


def _without_search(tools: object) -> object:
    """Coding agents offer the web search of OpenAI's servers unasked. The model is not told of it."""
    if not isinstance(tools, list):
        return tools
    return [
        t
        for t in tools
        if not (isinstance(t, dict) and t.get("type") in ("web_search", "web_search_preview"))
    ]


class _Format(shared.NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _TextOptions(Body):
    format: _Format = _Format()
    verbosity: shared.Verbosity | None = None


class _ReasoningOptions(Body):
    effort: shared.Effort | None = None
    # The thoughts themselves are always given.
    summary: Any = None
    generate_summary: Any = None
    context: Any = None


class ResponsesBody(shared.ChatOptions):
    input: _Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: shared.TokenLimit = None
    tools: Annotated[Many[_Tool], Field(max_length=MAX_TOOLS), BeforeValidator(_without_search)] = Field([])
    tool_choice: shared.OpenAiToolChoice = shared.ToolChoice()
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Many[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=shared.MAX_ALTERNATIVES)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[Table[Annotated[str, Field(max_length=512)]], Field(max_length=16)] = Field({})
    background: Literal[False] = False

    # These cannot change a reply.
    stream_options: Any = None
    client_metadata: Any = None
    max_tool_calls: Any = None  # It counts only the tools of OpenAI's servers.

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs > 0

    def request(self, items: Sequence[Turn]) -> TextRequest:
        """`items` are the whole conversation, with what was stored of it."""
        system = [Turn(role="system", parts=[self.instructions])] if self.instructions else []
        format = self.text.format
        options = {
            "max_new_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if self.wants_logprobs else None,
            "json_schema": shared.constraint(format.type, format),
            "tool_choice": self.tool_choice.mode,
        }
        return TextRequest(
            turns=[*system, *replies_joined(items)],
            tools=self.tool_choice.tools(self.tools),
            template_kwargs=self.template_kwargs(self.reasoning.effort, self.text.verbosity),
            options=self.sampling | self.thinking_options(self.reasoning.effort) | options,
            max_calls=None if self.parallel_tool_calls else 1,
            drops_oldest=self.truncation == "auto",
        )
