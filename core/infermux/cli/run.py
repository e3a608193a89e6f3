import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from infermux.cli.flags import JsonFlag, RawFlag, StatsFlag, SystemFlag, with_settings
from infermux.cli.prompts import read_prompt
from infermux.cli.terminal import open_engine, print_stats, show, utf8_text
from infermux.contract.errors import ConfigError
from infermux.contract.fields import parse
from infermux.contract.protocols import Engine, Session
from infermux.contract.results import Response
from infermux.contract.settings import Request
from infermux.contract.vision import Picture
from infermux.loading.config import Config
from infermux.media.images import read_picture


@with_settings
def run(
    prompt: Annotated[str, typer.Argument(help="What to ask. Text that is piped in comes before it.")] = "-",
    *,
    config: Config,
    request: dict[str, Any],
    system: SystemFlag = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to show before the prompt. It may be repeated.")
    ] = None,
    raw: RawFlag = False,
    stats: StatsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Stream a reply."""
    checked = parse(Request, request, "flags")
    if not as_json and (checked.num_responses > 1 or checked.logprobs is not None):
        raise ConfigError("Plain text cannot show --num-responses or --logprobs. Add --json.")
    if raw and (system is not None or image):
        raise ConfigError("--system and --image need the chat template, which --raw skips.")
    pictures = [read_picture(path) for path in image or ()]
    text = read_prompt(prompt, with_pipe=True)
    started = time.perf_counter()
    with open_engine(config) as engine:
        load_seconds = time.perf_counter() - started
        session = engine.create_session()
        add_prompt(session, text, system, pictures, raw=raw)
        if as_json:
            response = session.predict(**request)
            show(json.dumps(_summary(engine, response), ensure_ascii=False))
        else:
            response = print_reply(session, request)
        if stats:
            print_stats(engine, response, load_seconds)


def add_prompt(
    session: Session, text: str, system: str | None, pictures: Sequence[Picture] = (), *, raw: bool
) -> None:
    if system is not None:
        session.add_message("system", utf8_text(system))
    if raw:
        session.add_query_chunk(text)
    else:
        session.add_message("user", [*pictures, text])


def print_reply(session: Session, request: dict[str, Any]) -> Response:
    """The answer and any calls go to standard output, and the reasoning to standard error."""
    stream, is_thinking = session.stream(**request), False
    try:
        for chunk in stream:
            if chunk.reasoning:
                show(chunk.reasoning, end="", file=sys.stderr)
                is_thinking = True
            if is_thinking and (chunk.text or chunk.done):
                print(file=sys.stderr, flush=True)
                is_thinking = False
            show(chunk.text, end="")
            if chunk.tool_calls and chunk.response is not None:
                calls = [json.dumps(attrs.asdict(call), ensure_ascii=False) for call in chunk.tool_calls]
                show(("\n" if chunk.response.text else "") + "\n".join(calls), end="")
    finally:
        stream.close()
        print()
    assert chunk.response is not None
    return chunk.response


def _summary(engine: Engine, response: Response) -> dict[str, Any]:
    fields = attrs.asdict(response, filter=lambda field, _: field.name != "metrics")
    return fields | {
        "backend": engine.info.backend,
        "device": engine.info.device,
        "metrics": response.metrics.to_dict(),
    }
