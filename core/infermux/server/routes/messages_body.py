"""The parameters of Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from infermux.server.bodies import Body, Echoed, Many, Schema
from infermux.server.errors import unsupported
from infermux.server.text import parameters as shared
from infermux.server.text.bounds import MAX_MESSAGES, MAX_TOOLS
from infermux.server.text.request import Call, TextRequest, Turn, replies_joined


class _Text(Echoed):
    type: Literal["text"]
    text: str


class _ImageSource(Body):
    type: Literal["base64"]
    media_type: str = ""
    data: shared.Base64


class _Image(Body):
    type: Literal["image"]
    source: _ImageSource


class _Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Schema = Field({})


_Part = Annotated[_Text | _Image, Field(discriminator="type")]


class _ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[_Part], shared.text_as("text")] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


def _content(part: _Text | _Image) -> str | bytes:
    return part.text if isinstance(part, _Text) else part.source.data


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_Block], shared.text_as("text")]

    def turns(self) -> Iterator[Turn]:
        """Templates take a tool's result as a turn of its own."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            has_failed = result.is_error or result.status == "failed"
            parts = [*(["Error:"] if has_failed else []), *map(_content, result.content)]
            yield Turn(role="tool", parts=parts, call_id=result.tool_use_id)
        if len(self.content) > len(results) or not results:
            yield Turn(
                role=self.role,
                parts=[_content(block) for block in self.content if isinstance(block, _Text | _Image)],
                thoughts=[block.thinking for block in self.content if isinstance(block, _Thinking)],
                calls=[
                    Call(block.id, block.name, block.input)
                    for block in self.content
                    if isinstance(block, _ToolUse)
                ],
            )


class _Tool(shared.Function):
    type: Literal["custom"] = "custom"
    parameters: Schema = Field(alias="input_schema")
    # Every tool is shown at once, and its arguments stream as they come.
    defer_loading: bool = False
    eager_input_streaming: bool = False


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = Field(default="", max_length=256)
    disable_parallel_tool_use: bool = False

    @property
    def mode(self) -> str | None:
        if (self.type == "tool") != bool(self.name):
            raise unsupported("tool_choice", "A 'name' goes with the type 'tool', and with no other.")
        return {"auto": None, "any": "required", "tool": self.name, "none": "none"}[self.type]


class _ThinkingChoice(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**63)
    display: Any = None


class _Format(shared.NamedSchema):
    type: Literal["json_schema"]


class _OutputConfig(Body):
    effort: shared.Effort | None = None
    format: _Format | None = None


class MessagesBody(shared.ChatOptions):
    messages: Many[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Many[_Text], shared.text_as("text")] = Field([])
    max_tokens: shared.TokenLimit = None
    tools: Many[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingChoice | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    thread: Any = None

    # These cannot change a reply. The first only lets a server forget what it has room for.
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    def request(self) -> TextRequest:
        if self.thread is not None:
            error = unsupported("thread", "This server keeps no threads. Send the whole conversation.")
            # On this code, the tool runner of Anthropic's client does so by itself.
            error.body["error"]["details"] = {"error_code": "thread_unsupported_request"}
            raise error
        system = [block.text for block in self.system if block.text]
        turns = replies_joined(turn for message in self.messages for turn in message.turns())
        if turns[-1].role == "assistant" and not (turns[-1].parts or turns[-1].calls):
            turns.pop()
        effort, format = self.output_config.effort, self.output_config.format or self.output_format
        options = self.thinking_options(effort) | {
            "max_new_tokens": self.max_tokens,
            "json_schema": format and format.json_schema,
            "tool_choice": self.tool_choice.mode,
            "continue_final_message": bool(turns and turns[-1].role == "assistant") or None,
        }
        if self.thinking is not None:
            options["thinking"] = self.thinking.type != "disabled"
            if self.thinking.budget_tokens is not None:
                options["max_thinking_tokens"] = self.thinking.budget_tokens
        return TextRequest(
            turns=[Turn(role="system", parts=system), *turns] if system else turns,
            tools=[tool.tool for tool in self.tools],
            template_kwargs=self.template_kwargs(effort),
            options=self.sampling | options,
            max_calls=1 if self.tool_choice.disable_parallel_tool_use else None,
        )
