"""Who may call: the `Host`, the `Origin` and the API key."""

import re
import secrets

from starlette.datastructures import Headers

from infermux.server.errors import ApiError
from infermux.server.page import PUBLIC_PATHS
from infermux.server.settings import ServerSettings, is_loopback

#: Pages that this machine itself serves.
LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def require_access(settings: ServerSettings, path: str, headers: Headers) -> None:
    # A web page can point its own name at 127.0.0.1, but cannot change the name that it sends.
    if not _is_allowed_host(settings, host := headers.get("host", "")):
        raise ApiError(403, f"The Host {host!r:.80} is not allowed. See --allow-host.", code="invalid_host")
    origin = headers.get("origin")
    if origin is not None and not _is_allowed_origin(settings, origin, host):
        message = f"The Origin {origin!r:.80} is not allowed. See --allow-origin."
        raise ApiError(403, message, code="invalid_origin")
    if settings.api_key is not None and path != "/health" and path not in PUBLIC_PATHS:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(key.encode(), settings.api_key.encode()) for key in keys):
            message = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _is_allowed_origin(settings: ServerSettings, origin: str, host: str) -> bool:
    is_own = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
    return is_own or bool(re.fullmatch(LOCAL_ORIGIN, origin) or {"*", origin} & {*settings.allow_origin})


def _is_allowed_host(settings: ServerSettings, header: str) -> bool:
    allowed = {name.lower() for name in settings.allow_host}
    if "*" in allowed or not (allowed or is_loopback(settings.host)):
        return True
    match = _HOST.fullmatch(header.lower())
    return match is not None and (is_loopback(name := match[1] or match[2]) or name in allowed)
