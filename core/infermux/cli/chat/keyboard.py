"""Reads a chat's messages: from a terminal with editing and history, and from a pipe a line at a time."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from infermux.cli.terminal import utf8_text


def message_reader(commands: list[str], *, keeps_history: bool) -> Callable[[], str]:
    """What it gives raises `EOFError` at the end."""
    if not sys.stdin.isatty():
        return lambda: utf8_text(input())
    # Imported late: it would slow the start of every other command.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.output import create_output

    file = _history_file() if keeps_history else None
    editor: PromptSession[str] = PromptSession(
        [("ansicyan", "> ")],
        history=FileHistory(file) if file else None,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=_key_bindings(),
        prompt_continuation="  ",
        output=create_output(always_prefer_tty=True),
    )
    return lambda: utf8_text(editor.prompt())


def _key_bindings() -> Any:
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys

    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter", filter=~is_searching)
    @bindings.add("c-j", filter=~is_searching)  # What Enter became if it was typed during a reply.
    def send_unless_pasted(event: KeyPressEvent) -> None:
        """Some terminals do not mark a paste, but then more text has come in the same instant."""
        if any(not isinstance(press.key, Keys) for press in event.key_processor.input_queue):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return bindings


def _history_file() -> Path | None:
    try:
        path = platformdirs.user_state_path("infermux", appauthor=False, ensure_exists=True) / "chat-history"
        path.touch(mode=0o600)
    except OSError:  # A read-only home.
        return None
    return path
