import sys
from contextlib import suppress
from typing import Any

from infermux.cli.flags import StatsFlag, SystemFlag, with_settings
from infermux.cli.run import print_reply
from infermux.cli.terminal import note, open_engine, print_stats, utf8_text
from infermux.contract.errors import ConfigError, ContextOverflowError, InputError
from infermux.contract.fields import parse
from infermux.contract.settings import Request
from infermux.loading.config import Config


@with_settings
def chat(
    *, config: Config, request: dict[str, Any], system: SystemFlag = None, stats: StatsFlag = False
) -> None:
    """Hold a conversation. Ctrl-C cancels a reply; Ctrl-D or /exit leaves, and /reset starts again."""
    checked = parse(Request, request, "flags")
    if checked.num_responses > 1 or checked.logprobs is not None:
        raise ConfigError("A chat cannot show --num-responses or --logprobs. Use infermux run --json.")
    with open_engine(config) as engine:
        session = engine.create_session(on_overflow=config.session.get("on_overflow", "drop_oldest"))
        if system is not None:
            session.add_message("system", utf8_text(system))
        opening = len(session.messages)
        note(f"{engine.info.model} on {engine.info.backend}. Ctrl-C cancels a reply, and Ctrl-D leaves.")
        while True:
            try:
                line = _read_line()
                if line == "/exit":
                    return
                if line == "/reset":
                    session.rewind(messages=opening)
                elif line:
                    session.add_message("user", line)
                    response = print_reply(session, request)
                    if stats:
                        print_stats(engine, response, 0)
            except KeyboardInterrupt:
                note("(cancelled)")
            except (ContextOverflowError, InputError) as error:
                note(f"error: {error}")
            if session.messages[opening:] and session.messages[-1].role == "user":  # Never answered.
                session.rewind(messages=len(session.messages) - 1)


def _read_line() -> str:
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if is_interactive:
        with suppress(ImportError):  # Windows edits lines itself.
            import readline  # noqa: F401
    try:
        return utf8_text(input("> " if is_interactive else "")).strip()
    except EOFError:
        return "/exit"
