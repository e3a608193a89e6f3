"""Tools, and the ways in which families of models write a call to one."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, reraised_as
from infermux.contract.results import ToolCall

#: `{"type": "function", "function": {"name", "description", "parameters"}}`, as chat templates take it.
Tool = Mapping[str, Any]

_NAME = re.compile(r"[\w.-]{1,128}")
# The strictest templates, Mistral's, take only this.
_STRICT_ID = re.compile(r"[a-zA-Z0-9]{9}")


@attrs.frozen(kw_only=True)
class CallFormat:
    """A call is `marker`, `opening`, a JSON object with a name and arguments, and `closing`."""

    marker: str
    opening: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    #: Set where the name stands bare before this, and the object holds only the arguments.
    arguments_marker: str = ""
    #: An answer that is just the object is a call too.
    marker_is_optional: bool = False
    has_strict_ids: bool = False
    #: The template refuses a turn with several calls, though the model may write them.
    is_one_a_turn: bool = False

    @property
    def markers(self) -> list[str]:
        return [text for text in (self.marker, self.closing.strip(), self.arguments_marker) if len(text) > 1]

    def read(self, text: str, names: Collection[str], salt: int) -> tuple[list[ToolCall], str]:
        """The calls in `text`, which starts with one, and the rest of it. `salt` makes their ids unique."""
        between = re.compile(rf"(?:[\s,;]|{'|'.join(map(re.escape, self.markers))}|[\[\]])*")
        calls: list[ToolCall] = []
        remarks: list[str] = []  # What follows each call.
        while text:
            if found := self._read_one(between.sub("", text, count=1), names):
                name, arguments, text = found
                call_id = strict_id(f"{salt} {len(calls)} {name}")
                calls.append(ToolCall(id=call_id, name=name, arguments=arguments))
                text = text.lstrip().removeprefix(self.closing.strip()).lstrip()
                remarks.append("")
            elif remarks:
                end = at if (at := text.find(self.marker, 1)) > 0 else len(text)
                remarks[-1], text = remarks[-1] + text[:end], text[end:]
            else:
                break
        return calls, "\n".join(remark.rstrip() for remark in remarks if remark)

    def write(self, call: ToolCall) -> str:
        value = (
            call.arguments
            if self.arguments_marker
            else {"name": call.name, self.arguments_key: call.arguments}
        )
        opening = call.name + self.arguments_marker if self.arguments_marker else self.opening
        return f"{self.marker}{opening}{json.dumps(value, ensure_ascii=False)}{self.closing}"

    def _read_one(self, text: str, names: Collection[str]) -> tuple[str, dict[str, Any], str] | None:
        name = None
        if self.arguments_marker:
            name, _, text = text.partition(self.arguments_marker)
        try:
            arguments, end = json.JSONDecoder().raw_decode(text)
            if name is None:
                name = arguments["name"]
                arguments = arguments.get("arguments", arguments.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # No NaN or lone surrogate.
            return (name, arguments, text[end:]) if name in names and isinstance(arguments, dict) else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


_HERMES = CallFormat(marker="<tool_call>", opening="\n", closing="\n</tool_call>")
_LLAMA = CallFormat(
    marker="<|python_tag|>", arguments_key="parameters", marker_is_optional=True, is_one_a_turn=True
)
_MISTRAL = CallFormat(marker="[TOOL_CALLS]", opening="[", closing="]", has_strict_ids=True)
_MISTRAL_BY_NAME = CallFormat(marker="[TOOL_CALLS]", arguments_marker="[ARGS]", has_strict_ids=True)
# The first sign that a template shows decides. Some write other markup inside a familiar marker.
_SIGNS = {
    "<function=": None,
    "<arg_key>": None,
    "[CALL_ID]": None,
    "[ARGS]": _MISTRAL_BY_NAME,
    "[TOOL_CALLS] [": attrs.evolve(_MISTRAL, opening=" ["),
    "[TOOL_CALLS]": _MISTRAL,
    "<tool_call>": _HERMES,
    "<|python_tag|>": _LLAMA,
    "ipython": _LLAMA,
}


def call_format_of(template: str) -> CallFormat | None:
    if "tools" not in template:
        return None
    return next((known for sign, known in _SIGNS.items() if sign in template), None)


def strict_id(text: str) -> str:
    return text if _STRICT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def parse_tools(given: Sequence[Mapping[str, Any]]) -> tuple[Tool, ...]:
    """Copies of `given`, which may also be bare functions."""
    with reraised_as(ConfigError, "tools must be plain JSON"):
        copies = json.loads(json.dumps(given))
    tools: dict[str, Tool] = {}
    for tool in copies:
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if (
            not (isinstance(name, str) and _NAME.fullmatch(name))
            or tool.get("type", "function") != "function"
        ):
            raise ConfigError(
                f"The tool {tool!r:.80} is not a function with a name of letters, digits, '_', '.' or '-'. "
                'Write {"type": "function", "function": {"name": ..., "parameters": ...}}.'
            )
        if name in tools:
            raise ConfigError(f"Two tools are named '{name}'.")
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise ConfigError(f"The parameters of the tool '{name}' must be a JSON schema of type 'object'.")
        tools[name] = {"type": "function", "function": function}
    return tuple(tools.values())


def name_of(tool: Tool) -> str:
    return str(tool["function"]["name"])
