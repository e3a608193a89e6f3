from contextlib import closing
from typing import Annotated, Any

import typer

from infermux.cli.chat.conversation import Conversation, Leave
from infermux.cli.chat.keyboard import message_reader
from infermux.cli.flags import StatsFlag, SystemFlag, with_settings
from infermux.cli.terminal import note, utf8_text
from infermux.contract.errors import ConfigError, InfermuxError
from infermux.contract.fields import parse
from infermux.contract.settings import Request
from infermux.loading.config import Config


@with_settings
def chat(
    *,
    config: Config,
    request: dict[str, Any],
    system: SystemFlag = None,
    stats: StatsFlag = False,
    history: Annotated[bool, typer.Option(help="Keep what you type, for the arrow keys next time.")] = True,
) -> None:
    """Hold a conversation. /help lists its commands, Ctrl-C cancels a reply, and Ctrl-D leaves."""
    checked = parse(Request, request, "flags")
    if checked.num_responses > 1 or checked.logprobs is not None:
        raise ConfigError("A chat cannot show --num-responses or --logprobs. Use infermux run --json.")
    with closing(Conversation(config, request, stats=stats)) as conversation:
        if system is not None:
            conversation.replace_system_message(utf8_text(system))
        note("/help lists the commands. Ctrl-C cancels a reply, and Ctrl-D leaves.")
        read = message_reader(list(conversation.commands), keeps_history=history)
        while True:
            try:
                conversation.take(read())
            except (Leave, EOFError):
                return
            except KeyboardInterrupt:
                note("(cancelled)")
            except InfermuxError as error:
                if isinstance(error, ConfigError) and not conversation.is_in_command:
                    raise  # A flag is wrong, and every message would fail alike.
                note(f"error: {error}")
