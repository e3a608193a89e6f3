"""The tools that a model may call, and the ids of its calls."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, reraised_as

#: `{"type": "function", "function": {"name", "description", "parameters"}}`, as chat templates take it.
Tool = Mapping[str, Any]

_NAME = re.compile(r"[\w.-]{1,128}")
# The strictest templates, Mistral's, take only this.
_STRICT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_OWN_ID = re.compile(r"(call_([a-zA-Z0-9]{9})[0-9a-f]{11})([0-9a-f]{4})")


@attrs.frozen(kw_only=True)
class CallIds:
    """Makes the ids of one reply's calls: a stem, a random part and a check sum.

    A template sees only the stem, which depends on the prompt alone, so a seed still gives the same tokens.
    """

    prompt_hash: int = 0
    nonce: int = 0

    def of_candidate(self, index: int) -> "CallIds":
        return attrs.evolve(self, nonce=self.nonce + index)

    def make(self, index: int, written: str) -> str:
        stem = written if _STRICT_ID.fullmatch(written) else _digest(f"{self.prompt_hash} {index}", 9)
        start = f"call_{stem}{_digest(f'{self.nonce} {index}', 11)}"
        return start + _digest(start, 4)


def id_in_prompt(given: str, *, is_strict: bool) -> str:
    if (own := _OWN_ID.fullmatch(given)) and own[3] == _digest(own[1], 4):
        return own[2]
    return _digest(given, 9) if is_strict and not _STRICT_ID.fullmatch(given) else given


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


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


def schema_of(tool: Tool) -> Mapping[str, Any]:
    return dict(tool["function"].get("parameters") or {})
