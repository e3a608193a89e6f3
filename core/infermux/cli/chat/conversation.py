"""What a chat does with each message and command."""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from infermux.cli.run import print_reply
from infermux.cli.terminal import note, open_engine, print_stats
from infermux.contract.errors import InputError
from infermux.contract.fields import suggest
from infermux.contract.protocols import Engine, Session
from infermux.contract.results import Message
from infermux.contract.vision import Picture
from infermux.loading.config import Config
from infermux.media.images import read_picture

# A message may well begin with a path such as /etc/hosts.
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_KEYS = """
Enter sends, and Alt-Enter starts a new line. Pasted lines stay one message.
The arrow keys and Ctrl-R recall earlier messages. Begin with // to send what looks like a command."""


class Leave(Exception):
    pass


class Conversation:
    def __init__(self, config: Config, request: dict[str, Any], *, stats: bool) -> None:
        self._config = config
        self._request = request
        self._stats = stats
        self._pictures: list[Picture] = []
        self.is_in_command = False
        #: What each does with its argument, how that is written, and its help.
        self.commands: dict[str, tuple[Callable[[str], object], str, str]] = {
            "/model": (self._model, "[NAME]", "Show the model, or go on with another."),
            "/system": (self._system, "[TEXT]", "Show the system message, or replace it. - removes it."),
            "/image": (self._image, "FILE", "Add a picture to the next message."),
            "/save": (self._save, "FILE", "Write the chat to a file."),
            "/load": (self._load, "FILE", "Go on with a saved chat."),
            "/reset": (self._reset, "", "Start again, with the same system message."),
            "/help": (self._help, "", "Show this."),
            "/exit": (self._exit, "", "Leave."),
        }
        self._engine, self._session = self._open(config, [])

    def take(self, typed: str) -> None:
        command = _COMMAND.fullmatch(typed.strip())
        self.is_in_command = command is not None
        if command:
            name = "/help" if command[1] == "/?" else command[1].lower()
            if name not in self.commands:
                raise InputError(f"There is no command {name}. {suggest(name, list(self.commands))}")
            act, argument, _ = self.commands[name]
            if (command[2] and not argument) or (argument == "FILE" and not command[2]):
                raise InputError(f"Write it as: {name} {argument}")
            act(command[2] or "")
        elif text := typed.strip("\n").rstrip():
            self._send(text[1:] if text[0] == "/" and _COMMAND.fullmatch(text[1:]) else text)

    def replace_system_message(self, text: str | None) -> None:
        opening = [] if text is None else [Message(role="system", content=text)]
        messages = [*opening, *self._session.messages[len(self._opening) :]]
        self._go_on_with(self._with_messages(self._engine, self._config, messages))

    def close(self) -> None:
        self._engine.close()

    @property
    def _opening(self) -> list[Message]:
        return [message for message in self._session.messages[:1] if message.role == "system"]

    def _send(self, text: str) -> None:
        session, pictures, self._pictures = self._session, self._pictures, []
        session.add_message("user", [*pictures, text])
        try:
            response = print_reply(session, self._request)
        finally:
            if session.messages[-1].role == "user":  # Never answered.
                session.rewind(messages=len(session.messages) - 1)
        if self._stats:
            print_stats(self._engine, response, self._load_seconds)

    def _model(self, name: str) -> None:
        if not name:
            return _describe(self._engine)
        # The old one goes last, so that a failure leaves the chat as it was.
        old, config = self._engine, self._config.for_model(name)
        self._engine, self._session = self._open(config, self._session.messages)
        self._config = config
        return old.close()

    def _system(self, text: str) -> None:
        if text:
            self.replace_system_message(None if text == "-" else text)
        note("".join(message.text for message in self._opening) or "There is no system message.")

    def _image(self, name: str) -> None:
        picture = read_picture(_path(name))
        with self._engine.create_session() as trial:  # A text model refuses it now, not with the message.
            trial.add_message("user", [picture])
        self._pictures.append(picture)
        note(f"{_path(name)} goes with your next message.")

    def _save(self, name: str) -> None:
        self._session.save(_path(name))
        note(f"Saved {len(self._session.messages)} messages to {_path(name)}.")

    def _load(self, name: str) -> None:
        self._go_on_with(self._engine.restore_session(_path(name)))
        note(f"Loaded {len(self._session.messages)} messages from {_path(name)}.")

    def _reset(self, _: str) -> None:
        self._session.rewind(messages=len(self._opening))
        self._pictures = []

    def _help(self, _: str) -> None:
        for name, (_act, argument, meaning) in self.commands.items():
            note(f"{f'{name} {argument}':16}{meaning}")
        note(_KEYS)

    def _exit(self, _: str) -> None:
        raise Leave

    def _go_on_with(self, session: Session) -> None:
        self._session.close()
        self._session = session

    def _open(self, config: Config, messages: Sequence[Message]) -> tuple[Engine, Session]:
        started = time.perf_counter()
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(open_engine(config))
            session = self._with_messages(engine, config, messages)
            on_failure.pop_all()
        self._load_seconds = time.perf_counter() - started
        _describe(engine)
        return engine, session

    @staticmethod
    def _with_messages(engine: Engine, config: Config, messages: Sequence[Message]) -> Session:
        session = engine.create_session(on_overflow=config.session.get("on_overflow", "drop_oldest"))
        if messages:
            session.add_messages(messages)
        return session


def _describe(engine: Engine) -> None:
    note(f"{engine.info.model} on {engine.info.backend} ({engine.info.device}).")


def _path(typed: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    with suppress(ValueError):
        if len(words := shlex.split(typed, posix=sys.platform != "win32")) == 1:
            typed = words[0].strip('"')
    return Path(os.path.expanduser(typed))  # noqa: PTH111 - Path's raises for an unknown user.
