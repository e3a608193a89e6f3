"""Reads a request's parameters. One that a route does not declare is refused by name."""

import codecs
import functools
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
import pydantic_core

from infermux.server.errors import ApiError
from infermux.server.visit import Visit

MAX_SCHEMA_DEPTH = 64
MAX_VALUES = 500_000
MAX_CONTAINERS = 100_000
# A smaller body is read in less time than it takes to reach another thread and come back.
_LIGHT_BYTES = 16 << 10
_BLOCK_BYTES = 1 << 20
# About what Python takes for each, once it is parsed.
_VALUE_BYTES, _CONTAINER_BYTES = 64, 512
#: Any object may have these, and they cannot change a reply: prefixes are cached unasked.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")

T = TypeVar("T")
# Pydantic would otherwise describe every wrong item, at a kilobyte each.
Many = Annotated[list[T], pydantic.Field(fail_fast=True)]
Table = Annotated[dict[str, T], pydantic.Field(fail_fast=True)]


class Body(pydantic.BaseModel):
    """A `Literal` field with one value is a parameter that is supported only where it changes nothing."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _what_counts(cls, given: object) -> object:
        """`null` is unset, and of unknown parameters only the first is reported."""
        if not isinstance(given, dict):
            return given
        names = _names(cls)
        others = (k for k, v in given.items() if k not in names and k not in _CACHE_HINTS and v is not None)
        kept = {key: value for key, value in given.items() if key in names and value is not None}
        return kept if (unknown := next(others, None)) is None else kept | {unknown: None}


class Echoed(Body):
    """A piece of an earlier reply. Clients send these back with whatever they have added."""

    model_config = pydantic.ConfigDict(extra="ignore")


B = TypeVar("B", bound=Body)


@functools.cache
def _names(kind: type[Body]) -> set[object]:
    aliases = (field.validation_alias or name for name, field in kind.model_fields.items())
    return {name for alias in aliases for name in getattr(alias, "choices", [alias])}


async def read_json(visit: Visit, kind: type[B]) -> B:
    body = visit.body
    if len(body) <= _LIGHT_BYTES:
        return _parse(body, kind)
    visit.hold(await visit.in_turn(lambda: _parsed_size(body)))
    return await visit.in_turn(lambda: _parse(body, kind))


def _parse(body: bytes, kind: type[B]) -> B:
    try:
        # Unlike the standard parser, it refuses endless nesting and halves of surrogate pairs.
        given = pydantic_core.from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return validate(kind, given)


def _parsed_size(body: bytes) -> int:
    """The memory that parsing would take, from the punctuation outside strings. Too much is refused."""
    codes = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    values = containers = 0
    in_string = np.False_
    for start in range(0, len(codes), _BLOCK_BYTES):
        block = codes[start : start + _BLOCK_BYTES]
        quoted = np.logical_xor.accumulate(block == ord('"')) ^ in_string
        outside, in_string = block[~quoted].tobytes(), quoted[-1]
        values += outside.count(b",") + outside.count(b":")
        containers += outside.count(b"[") + outside.count(b"{")
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            limits = f"{MAX_VALUES:,} keys and values, or of {MAX_CONTAINERS:,} objects and arrays"
            raise ApiError(400, f"The body is over the limit of {limits}.", code="invalid_json")
    return len(body) + values * _VALUE_BYTES + containers * _CONTAINER_BYTES


def validate(kind: type[B], given: dict[str, Any]) -> B:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in problem["loc"])[1:]
    reason = problem["msg"].removeprefix("Value error, ")
    code, message = {
        "extra_forbidden": ("unsupported_parameter", f"Unsupported parameter '{param}'. Leave it out."),
        "missing": ("missing_required_parameter", f"Missing parameter '{param}'."),
        "literal_error": ("unsupported_value", f"Unsupported value of '{param}'. {reason}."),
    }.get(problem["type"], ("invalid_value", f"Invalid value of '{param}': {reason:.300}."))
    raise ApiError(400, message, code=code, param=param)


def require_shallow(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return schema
    raise ValueError(f"its objects and arrays nest deeper than the limit of {MAX_SCHEMA_DEPTH}")


Schema = Annotated[dict[str, Any], pydantic.AfterValidator(require_shallow)]
