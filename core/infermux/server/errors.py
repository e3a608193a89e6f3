"""Every failure in the shape of OpenAI's errors, or on Anthropic's routes in that of theirs."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.exceptions import HTTPException

from infermux.contract.errors import (
    ClosedError,
    ConfigError,
    ContextOverflowError,
    InfermuxError,
    InputError,
    UnsupportedFeatureError,
)
from infermux.server.log import log

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    @property
    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, self.body["error"]["type"])
        return {"type": "error", "error": self.body["error"] | {"type": kind}}

    def response(self, path: str) -> Response:
        body = self.for_anthropic if path.startswith("/v1/messages") else self.body
        return Response(json.dumps(body), self.status, self._headers, "application/json")


def busy(limit: str, code: str) -> ApiError:
    message = f"The server holds its limit of {limit}. Try again shortly."
    return ApiError(429, message, code=code, headers={"Retry-After": "1"})


def unsupported(param: str, remedy: str) -> ApiError:
    message = f"Unsupported value of '{param}'. {remedy}"
    return ApiError(400, message, code="unsupported_value", param=param)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail.rstrip('.')}.", headers=error.headers)
        case ContextOverflowError():
            message = (
                f"The request needs room for at least {error.needed} tokens, but the model's maximum context "
                f"length is {error.limit}. Shorten the input."
            )
            return ApiError(400, message, code="context_length_exceeded")
        case ConfigError() | InputError() | UnsupportedFeatureError():
            return ApiError(400, f"{error!s:.2000}")
        case ClosedError():
            return ApiError(503, "The server is shutting down.")
    log.error("A request failed.", exc_info=error)
    return ApiError(500, str(error) if isinstance(error, InfermuxError) else "See the server's log.")
