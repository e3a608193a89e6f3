"""Reads a request's parameters. One that a route does not declare is refused by name."""

import codecs
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from fastapi import Request

from infermux.server.errors import ApiError

MAX_SCHEMA_DEPTH = 64


class Body(pydantic.BaseModel):
    """A `Literal` field with one value is a parameter that is supported only where it changes nothing."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: object) -> object:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


B = TypeVar("B", bound=Body)


async def read_json(request: Request, kind: type[B]) -> B:
    body = (await request.body()).removeprefix(codecs.BOM_UTF8)
    try:
        # Unlike the standard parser, it refuses endless nesting and halves of surrogate pairs.
        given = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return validate(kind, given)


def validate(kind: type[B], given: dict[str, Any]) -> B:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors(include_url=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in problem["loc"])[1:]
    reason = problem["msg"].removeprefix("Value error, ")
    code, message = {
        "extra_forbidden": ("unsupported_parameter", f"Unsupported parameter '{param}'. Leave it out."),
        "missing": ("missing_required_parameter", f"Missing parameter '{param}'."),
        "literal_error": ("unsupported_value", f"Unsupported value of '{param}'. {reason}."),
    }.get(problem["type"], ("invalid_value", f"Invalid value of '{param}': {reason:.300}."))
    raise ApiError(400, message, code=code, param=param)


def _require_shallow(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return schema
    raise ValueError(f"its objects and arrays nest deeper than the limit of {MAX_SCHEMA_DEPTH}")


Schema = Annotated[dict[str, Any], pydantic.AfterValidator(_require_shallow)]
