import importlib.util
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from infermux.cli.flags import Command, Flags, with_flags
from infermux.cli.terminal import note, progress_display
from infermux.contract.errors import UnsupportedFeatureError
from infermux.contract.fields import parse, setting
from infermux.contract.settings import EngineSettings, SessionOptions
from infermux.loading.config import Config, read_config
from infermux.server.settings import API_KEY_VARIABLE, ServerSettings, is_loopback

_LIBRARIES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


@attrs.frozen(kw_only=True)
class _OtherModels:
    transcriber: str | None = setting(None, "A Whisper model, for /v1/audio/transcriptions.")
    speaker: str | None = setting(None, "A Piper voice, for /v1/audio/speech.")
    painter: str | None = setting(None, "A diffusion model, for /v1/images/generations.")


def _with_server_settings(command: Command) -> Command:
    def fill(file: Path | None, flags: Flags) -> dict[str, Any]:
        others = {kind: {"model": model} for kind, model in flags["Other models"].items()}
        server = {"api_key": os.environ.get(API_KEY_VARIABLE)} | flags["Server"]
        config = read_config(file, flags["Engine"] | others | {"session": flags["Session"]})
        return {"config": config, "request": server}

    kinds = {"Server": ServerSettings, "Engine": EngineSettings, "Other models": _OtherModels}
    kinds["Session"] = SessionOptions
    return with_flags(command, {panel: attrs.fields(kind) for panel, kind in kinds.items()}, fill)


@_with_server_settings
def serve(*, config: Config, request: dict[str, Any]) -> None:
    """Serve models over OpenAI's HTTP protocol."""
    settings = parse(ServerSettings, request, "flags")
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise UnsupportedFeatureError(
            f"The server needs {missing[0]}. Install the serve extra, or run: "
            "pip install fastapi prometheus-client python-multipart uvicorn"
        )
    from infermux.server import app, process, served

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the models are closed, too.
    with process.listen(settings) as listener, ExitStack() as stack:
        if settings.api_key is None and not is_loopback(settings.host):
            note(f"warning: anyone who can reach {settings.host} can use this server. Set --api-key.")
        with progress_display() as progress:
            models = stack.enter_context(served.load_served(config, settings.name, progress))
        note(f"Serving {', '.join(models.names)} on {process.url_of(listener)}/v1")
        process.run(app.create_app(models, settings), listener, settings)
