"""Reads a batch's input. A bad line becomes a job too, whose result is its fault."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from infermux.contract.errors import InputError, reraised_as

ID_PREFIX = "batch_req_"
_MOST_BYTES = 256 << 20
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENCODER_URLS = ("/v1/embeddings", "/v1/rerank")
_URLS = (_CHAT, _COMPLETIONS, "/v1/responses", "/v1/messages", *ENCODER_URLS)
_WHOLE_FILE_JSON = re.compile(r'\s*(\{ *\r?\n\s*"|\[\s*(\{|"[^\n]*",))')


@attrs.frozen(kw_only=True)
class Job:
    line: int
    #: The same in every run that would give the same result.
    id: str
    custom_id: str | int
    url: str = ""
    body: Mapping[str, Any] = attrs.Factory(dict)
    fault: str | None = None


def read_jobs(path: Path, flags: Mapping[str, Any], system: str | None, manner: str) -> list[Job]:
    """`flags` are defaults for each request. `manner` stands for all else that decides a result."""
    lines = _read_lines(path)
    is_json = path.suffix.lower() != ".txt" and (
        any(line.lstrip().startswith("{") for line in lines.values())
        or all(re.fullmatch(r'\s*".*"\s*', line) for line in lines.values())
    )
    defaults, jobs, first_lines = _as_parameters(flags), [], dict[object, int]()
    for number, line in lines.items():
        custom_id: str | int = f"line-{number}"
        try:
            given = _parse(line) if is_json else _text(line)
            given = given if isinstance(given, dict) else {"prompt": given}
            # A table that is saved as JSON has null in each column that a row does not use.
            given = {key: value for key, value in given.items() if value is not None}
            custom_id = _custom_id(given.pop("custom_id", custom_id))
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise ValueError(f"Its custom_id is also that of line {first}. Give each line its own.")
            url, body = _request(given, system)
        except ValueError as error:
            id = _id([number, line])
            jobs.append(Job(line=number, id=id, custom_id=custom_id, fault=str(error)))
            continue
        body = defaults | body if url in (_CHAT, _COMPLETIONS) else body
        id = _id([custom_id, url, body, manner])
        jobs.append(Job(line=number, id=id, custom_id=custom_id, url=url, body=body))
    return jobs


def _read_lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by their number."""
    with reraised_as(InputError, f"Cannot read {path}"), path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise InputError(f"{path} is over the limit of {_MOST_BYTES >> 20} MiB. Split it.")
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    if path.suffix.lower() != ".txt" and _WHOLE_FILE_JSON.match(text):
        raise InputError(
            f"{path} is JSON that is not one request a line. Rewrite it with: jq -c '.[]' for an array, "
            "or jq -c . for objects."
        )
    # Not `splitlines`, which also cuts at characters that JSON allows within a string.
    lines = (line.removeprefix("\ufeff") for line in re.split(r"\r*\n|\r", text))
    if not (kept := {number: line for number, line in enumerate(lines, 1) if line.strip()}):
        raise InputError(f"{path} is empty.")
    return kept


def _text(line: str) -> str:
    if re.search("[\ud800-\udfff]", line):
        raise ValueError("It is not UTF-8 text. Save the file as UTF-8.")
    return line


def _parse(line: str) -> dict[str, Any] | str:
    try:
        given = json.loads(_text(line).strip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON: {error.msg} (column {error.colno}).") from None
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    if not isinstance(given, dict | str):
        raise ValueError("It is neither a JSON object nor a prompt in quotes.")
    return given


def _custom_id(given: object) -> str | int:
    if not isinstance(given, str | int):
        raise ValueError(f"custom_id must be text, not {given!r:.40}.")
    return given


def _request(given: dict[str, Any], system: str | None) -> tuple[str, dict[str, Any]]:
    if "body" in given:
        method, url, body = given.pop("method", "POST"), given.pop("url", _CHAT), given.pop("body")
        if given:
            raise ValueError(f"{min(given)!r:.40} belongs in the body, or nowhere.")
        if str(method).upper() != "POST" or url not in _URLS:
            raise ValueError(
                f"It is a {method!r:.20} to {url!r:.60}, not a POST to one of: {', '.join(_URLS)}."
            )
        if not isinstance(body, dict):
            raise ValueError(f"Its body must be a JSON object, not {body!r:.40}.")
    elif "messages" in given:
        url, body = _CHAT, given
    elif isinstance(prompt := given.pop("prompt", None), str):
        opening = [] if system is None else [{"role": "system", "content": system}]
        url, body = _CHAT, given | {"messages": [*opening, {"role": "user", "content": prompt}]}
    else:
        raise ValueError("It needs 'body', as in OpenAI's Batch API, or 'messages', or text as 'prompt'.")
    if body.get("stream"):
        raise ValueError("A batch cannot stream. Leave 'stream' out.")
    return url, body


def _as_parameters(flags: Mapping[str, Any]) -> dict[str, Any]:
    parameters = dict(flags)
    if "max_new_tokens" in parameters:
        parameters["max_tokens"] = parameters.pop("max_new_tokens")
    if "json_schema" in parameters:
        schema = {"schema": parameters.pop("json_schema")}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return parameters


def _id(facts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]
