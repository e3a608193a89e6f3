"""Every failure in the shape of OpenAI's errors."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from infermux.contract.errors import (
    ClosedError,
    ConfigError,
    ContextOverflowError,
    InfermuxError,
    InputError,
    UnsupportedFeatureError,
)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger("infermux.server")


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

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, self._headers, "application/json")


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
                f"The request needs room for {error.needed} tokens, but the model's maximum context length "
                f"is {error.limit}. Shorten the input."
            )
            return ApiError(400, message, code="context_length_exceeded")
        case ConfigError() | InputError() | UnsupportedFeatureError():
            return ApiError(400, str(error))
        case ClosedError():
            return ApiError(503, "The server is shutting down.")
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, str(error) if isinstance(error, InfermuxError) else "See the server's log.")


async def respond_to_error(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()
