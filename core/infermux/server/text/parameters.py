"""The parameters that several protocols have, and what each means to a session."""

import binascii
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import attrs
import pydantic_core
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, PlainValidator

from infermux.server.bodies import Body, Many, Schema, Table, require_shallow
from infermux.server.errors import unsupported
from infermux.server.events import Json

MAX_ALTERNATIVES = 20
MAX_CHOICES = 16
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_THINKING_TOKENS = {"minimal": 128, "low": 1024, "medium": 4096}


def _stops(given: object) -> object:
    stops = [given] if isinstance(given, str) else given
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _base64_bytes(text: object) -> bytes:
    if not (isinstance(text, str) and text.isascii()):
        raise ValueError("it must be base64")
    return binascii.a2b_base64(text.encode().translate(None, b" \t\r\n"), strict_mode=True)


def _data_url_bytes(url: object) -> bytes:
    if not (isinstance(url, str) and (prefix := _DATA_URL.match(url))):
        raise ValueError("it must be a data URL (data:image/png;base64,...); the server fetches nothing")
    return _base64_bytes(url[prefix.end() :])


def call_arguments(given: str | Json) -> Json:
    """Templates need an object, so what a model wrote amiss is kept as text in one."""
    with suppress(ValueError):
        parsed = (
            pydantic_core.from_json(given.strip() or "{}", allow_inf_nan=False)
            if isinstance(given, str)
            else given
        )
        if isinstance(parsed, dict | None):
            return require_shallow(parsed or {})
    return {"arguments": given}


def text_as(kind: str) -> BeforeValidator:
    """For a list of parts that may be given as one text."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


Stops = Annotated[Many[Annotated[str, Field(max_length=256)]], Field(max_length=16), BeforeValidator(_stops)]
#: The only ways in for an image, so that no request names a file or an address.
DataUrl = Annotated[bytes, BeforeValidator(_data_url_bytes)]
Base64 = Annotated[bytes, BeforeValidator(_base64_bytes)]
#: -1 is no limit, as llama.cpp and Ollama have it.
TokenLimit = Annotated[
    Annotated[int, Field(ge=1, lt=2**63)] | None,
    BeforeValidator(lambda limit: None if limit == -1 else limit),
]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
#: An image is always scaled as its model says.
Detail = Literal["auto", "high"]
Verbosity = Literal["low", "medium", "high"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Sampling(Body):
    """What `Session.predict` takes as it is. Every protocol takes all of it, whoever defined each."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1, lt=2**31), AfterValidator(lambda k: max(k, 0))] | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Table[Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops | None = Field(None, validation_alias=AliasChoices("stop", "stop_sequences"))
    ignore_eos: bool | None = None
    regex: str | None = Field(None, max_length=1 << 20)
    grammar: str | None = Field(None, max_length=1 << 20)


class TextBody(Sampling):
    model: str | None = None
    stream: bool = False

    # These cannot change a reply.
    user: Any = None
    metadata: Any = None
    keep_alive: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    @property
    def sampling(self) -> Json:
        return {name: getattr(self, name) for name in Sampling.model_fields}


class ChatOptions(TextBody):
    #: Only switches: text would reach the template with its control tokens intact.
    chat_template_kwargs: Table[bool] = Field({}, max_length=64)
    max_thinking_tokens: int | None = Field(None, ge=0, lt=2**63)

    def thinking_options(self, effort: Effort | None) -> Json:
        budget = self.max_thinking_tokens
        if budget is None:
            budget = _THINKING_TOKENS.get(effort or "")
        return {"thinking": effort and effort != "none", "max_thinking_tokens": budget}

    def template_kwargs(self, effort: Effort | None, verbosity: Verbosity | None = None) -> Json:
        """Some templates, such as gpt-oss's, put these words into the prompt themselves."""
        words = {"reasoning_effort": effort} if effort in ("low", "medium", "high") else {}
        return words | ({"verbosity": verbosity} if verbosity else {}) | self.chat_template_kwargs


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class Function(Body):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def tool(self) -> Json:
        fields = {name: value for name in Function.model_fields if (value := getattr(self, name)) is not None}
        return {"type": "function", "function": fields}


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: Schema = Field(default={}, validation_alias="schema")
    strict: bool | None = None


def constraint(kind: str, schema: NamedSchema | None) -> Json | None:
    if kind == "json_schema" and schema is not None:
        return schema.json_schema
    return {"type": "object"} if kind == "json_object" else None


@attrs.frozen
class ToolChoice:
    #: As `Session.predict` takes it.
    mode: str | None = None
    #: Where only some of the request's tools may be called.
    allowed: Collection[str] | None = None

    @classmethod
    def read(cls, given: object) -> "ToolChoice":
        """As either of OpenAI's protocols spells it."""
        match given:
            case "auto" | "none" | "required":
                return cls(str(given))
            case {"type": "allowed_tools", "allowed_tools": dict(inner)} if "allowed_tools" not in inner:
                return cls.read({"type": "allowed_tools", **inner})
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                return cls(mode, set(map(_function_name, tools)))
        return cls(_function_name(given))

    def tools(self, functions: Sequence[Function]) -> list[Json]:
        names = {function.name for function in functions}
        if unknown := [name for name in self.allowed or () if name not in names]:
            raise unsupported("tool_choice", f"It allows {unknown[0]!r:.80}, which is not among the tools.")
        return [f.tool for f in functions if self.allowed is None or f.name in self.allowed]


def _function_name(given: object) -> str:
    match given:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name[:256]
    raise ValueError("it must be auto, none, required, a function by its name, or allowed_tools")


OpenAiToolChoice = Annotated[ToolChoice, PlainValidator(ToolChoice.read, json_schema_input_type=str)]
