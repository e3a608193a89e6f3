import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from infermux.cli.flags import Command, Fields, Flags, with_flags
from infermux.cli.terminal import note, progress_display, require_server
from infermux.contract.fields import parse, setting
from infermux.contract.settings import EngineSettings, SessionOptions
from infermux.loading.config import Config, read_config
from infermux.server.settings import API_KEY_VARIABLE, ServerSettings, is_loopback


@attrs.frozen(kw_only=True)
class _OtherModels:
    transcriber: str | None = setting(None, "A Whisper model, for /v1/audio/transcriptions.")
    speaker: str | None = setting(None, "A Piper voice, for /v1/audio/speech.")
    painter: str | None = setting(None, "A diffusion model, for /v1/images/generations.")
    embedder: str | None = setting(None, "An embedding model, for /v1/embeddings.")
    reranker: str | None = setting(None, "A cross-encoder, for /v1/rerank.")


@attrs.frozen(kw_only=True)
class _Models:
    model: tuple[str, ...] = setting((), "A folder, a file or a Hugging Face hub id. Repeat it for several.")


def _with_server_settings(command: Command) -> Command:
    def fill(file: Path | None, flags: Flags) -> dict[str, Any]:
        others: dict[str, Any] = {kind: {"model": model} for kind, model in flags["Other models"].items()}
        first, *more = dict.fromkeys(flags["Engine"].pop("model", [None]))
        if first is None and "weights" in flags["Engine"]:  # With a chat model, the flag is that model's.
            for kind in others.keys() & {"embedder", "reranker"}:
                others[kind]["weights"] = flags["Engine"]["weights"]
        others |= {"model": first, "models": {name: {} for name in more}}
        server = {"api_key": os.environ.get(API_KEY_VARIABLE)} | flags["Server"]
        config = read_config(file, flags["Engine"] | others | {"session": flags["Session"]})
        return {"config": config, "request": server}

    panels: dict[str, Fields] = {
        "Server": attrs.fields(ServerSettings),
        "Engine": [*attrs.fields(_Models), *(f for f in attrs.fields(EngineSettings) if f.name != "model")],
        "Other models": attrs.fields(_OtherModels),
        "Session": attrs.fields(SessionOptions),
    }
    return with_flags(command, panels, fill)


@_with_server_settings
def serve(*, config: Config, request: dict[str, Any]) -> None:
    """Serve models over OpenAI's and Anthropic's HTTP protocols."""
    settings = parse(ServerSettings, request, "flags")
    require_server("The server")
    from infermux.server import app, log, process, served

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the models are closed, too.
    with process.listen(settings) as listener, ExitStack() as stack:
        if settings.api_key is None and not is_loopback(settings.host):
            note(f"warning: anyone who can reach {settings.host} can use this server. Set --api-key.")
        with progress_display() as progress:
            models = stack.enter_context(served.load_served(config, settings.name, progress, settings))
        note(f"Serving {', '.join(models.names)} on {process.url_of(listener)}/v1")
        note(f"The chat page is at {process.url_of(listener)}/")
        stack.enter_context(log.logging_to_standard_error(quiet=settings.quiet))
        process.run(app.create_app(models, settings), listener, settings)
