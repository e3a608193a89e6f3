"""Reads a prompt from its argument and from standard input."""

import os
import select
import stat
import sys

from infermux.cli.terminal import note, utf8_text
from infermux.contract.errors import InputError

_MOST_CHARACTERS = 1 << 24
_PATIENCE_SECONDS = 2


def read_prompt(prompt: str, *, with_pipe: bool = False) -> str:
    """`-` stands for standard input. `with_pipe` puts what is piped in before any other prompt."""
    if prompt == "-":
        parts = [_read_standard_input()]
    else:
        parts = [_read_standard_input() if with_pipe and _has_input() else "", utf8_text(prompt)]
    if not (text := "\n\n".join(filter(None, parts))):
        raise InputError("The prompt is empty.")
    return text


def _read_standard_input() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note(f"Type the prompt, and end it with {'Ctrl-Z' if sys.platform == 'win32' else 'Ctrl-D'}.")
    text = sys.stdin.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"Standard input is over the {_MOST_CHARACTERS:,} characters that a prompt may be.")
    return utf8_text(text.removesuffix("\n"))  # So that `echo TEXT |` is the same as the argument TEXT.


def _has_input() -> bool:
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError):  # It is closed, or a program that calls us has replaced it.
        return False
    if stat.S_ISSOCK(mode):  # Node.js and sshd give every child one, which may stay open and silent.
        return _is_readable(0)
    if stat.S_ISFIFO(mode) and sys.platform != "win32" and not _is_readable(_PATIENCE_SECONDS):
        note("Waiting for standard input, which is a pipe. If it is not meant as input, add: < /dev/null")
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _is_readable(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])
