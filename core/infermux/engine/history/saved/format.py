"""The file of a saved session: JSON with a version and a checksum.

These records are the format. A change that an older release would misread needs a new version.
"""

import hashlib
import json
import os
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import cattrs.preconf.json

from infermux.contract.errors import SessionFileError, reraised_as

FORMAT, VERSION = "infermux-session", 1
MAX_BYTES = 256 << 20


@attrs.frozen(kw_only=True)
class SavedPart:
    text: str | None = None
    #: A PNG file in Base64.
    image: str | None = None


@attrs.frozen(kw_only=True)
class SavedCall:
    id: str
    name: str
    arguments: dict[str, Any]


@attrs.frozen(kw_only=True)
class SavedReply:
    text: str
    token_ids: list[int]
    lead: str
    is_open: bool
    span: tuple[int, int] | None


@attrs.frozen(kw_only=True)
class SavedMessage:
    role: str
    content: list[SavedPart]
    reasoning: str = ""
    tool_calls: list[SavedCall] = attrs.Factory(list)
    tool_call_id: str | None = None
    name: str | None = None
    generated: SavedReply | None = None


@attrs.frozen(kw_only=True)
class SavedHistory:
    token_ids: list[int]
    settled: int
    #: A chat.
    messages: list[SavedMessage] = attrs.Factory(list)
    tools: list[dict[str, Any]] = attrs.Factory(list)
    lead: str | None = None
    #: Raw text that is not yet fixed as ids; where the backend hides its tokens, all of it.
    text: str = ""
    text_start: int = 0
    replies: list[tuple[int, int]] = attrs.Factory(list)
    is_open: bool = False


@attrs.frozen(kw_only=True)
class SavedSession:
    model: str
    tokenizer: str
    options: dict[str, Any]
    seed: int
    draws: int
    started: datetime
    history: SavedHistory


_converter = cattrs.preconf.json.make_converter(omit_if_default=True, detailed_validation=False)


def write_session(path: str | os.PathLike[str], session: SavedSession) -> None:
    """Whatever happens, `path` holds either what it did before or the whole new file."""
    with reraised_as(SessionFileError, f"Cannot save the session to {path}"):
        json.dumps(session.options.get("template_kwargs"))  # Any other value would come back changed.
        body = json.loads(_converter.dumps(session))
        document = {"format": FORMAT, "version": VERSION, "sha256": _checksum(body), "session": body}
        content = json.dumps(document, ensure_ascii=False).encode()
        _require_size(len(content), path)
        target = Path(path).expanduser().resolve()
        descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".infermux-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            Path(temporary).replace(target)
        finally:
            Path(temporary).unlink(missing_ok=True)


def read_session(path: str | os.PathLike[str]) -> SavedSession:
    with reraised_as(SessionFileError, f"Cannot read {path}"), Path(path).expanduser().open("rb") as file:
        _require_size(os.fstat(file.fileno()).st_size, path)
        content = file.read(MAX_BYTES)
    with reraised_as(SessionFileError, f"{path} is damaged, or is not a saved session"):
        document = json.loads(content)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise SessionFileError(f"{path} is not a saved session.")
        if document["version"] > VERSION:
            raise SessionFileError(
                f"{path} has version {document['version']} of the format, and this release reads up to "
                f"version {VERSION}. Upgrade infermux."
            )
        if document["sha256"] != _checksum(document["session"]):
            raise SessionFileError(f"{path} is damaged: its content does not match its checksum.")
        return _converter.structure(document["session"], SavedSession)


def _checksum(body: object) -> str:
    """Of the values, so that line ends and indentation do not count."""
    return hashlib.sha256(json.dumps(body, separators=(",", ":")).encode()).hexdigest()


def _require_size(size: int, path: object) -> None:
    if size > MAX_BYTES:
        raise SessionFileError(f"{path}: {size:,} bytes are over the {MAX_BYTES:,} that a session may take.")
