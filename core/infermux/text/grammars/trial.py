"""Tries each new grammar in a process of its own, within limits, before this process compiles it."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from infermux.contract.errors import ConfigError, InferenceError, reraised_as

MAX_CHARACTERS = 1 << 20
MAX_SECONDS = 1.5
MAX_BYTES = 256 << 20
# So that one slow grammar keeps no other waiting.
_MOST_AT_ONCE = 2
_TOO_COSTLY = (
    f"it is too complex. Compiling may take {MAX_SECONDS} seconds and {MAX_BYTES >> 20} MB, and its rules or "
    "$refs may be a few hundred deep. Make it smaller or flatter"
)
_PLAIN_WORDS = {
    "NoExtension": "at some point no text fits it. Look for a rule that never ends or matches nothing",
    "fuel": "it is too complex. Use smaller repeat counts and fewer optional parts",
    "too many": "it is too complex. Use smaller repeat counts and fewer optional parts",
    "items; max is": "it is too complex. Use fewer optional parts and fewer alternatives",
}


def require_size(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")


def in_plain_words(fault: str) -> str:
    first = fault.partition("<state>")[0].strip()[:500]
    return next((words for sign, words in _PLAIN_WORDS.items() if sign.lower() in first.lower()), first)


class GrammarFault(ConfigError):
    """Says why, as a clause. The caller knows which option or tool is at fault."""

    is_too_costly = False


class Trials:
    """Thread-safe. Its processes start when they are first needed, and end with `close` or with this one."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._turns = threading.Semaphore(_MOST_AT_ONCE)
        self._owner = os.getpid()
        self._is_closed = False

    def as_lark(self, kind: str, text: str) -> str:
        """A `regex`, or a `grammar` in Lark or GBNF."""
        return self._ask({kind: text})["lark"]

    def check(self, grammar: str) -> None:
        self._ask({"written": grammar})

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(IndexError):
            while self._owner == os.getpid():
                _end(self._idle.pop())

    def _ask(self, question: dict[str, str]) -> dict[str, str]:
        with self._turns:
            process, line = self._take(), ""
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps(question), file=process.stdin, flush=True)
                    line = process.stdout.readline()
            finally:
                if line and not self._is_closed:
                    self._idle.append(process)
                else:
                    _end(process)
        answer: dict[str, str] = json.loads(line) if line else {"fault": _TOO_COSTLY}
        if "fault" in answer:
            fault = GrammarFault(in_plain_words(answer["fault"]))
            fault.is_too_costly = not line
            raise fault
        return answer

    def _take(self) -> "subprocess.Popen[str]":
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        script = Path(__file__).with_name("trial_process.py")
        with reraised_as(InferenceError, "Cannot start the process that checks grammars"):
            process = subprocess.Popen(
                [sys.executable, "-P", str(script), str(MAX_SECONDS), str(MAX_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="ascii",
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            if not (process.stdout and process.stdout.readline()):
                _end(process)
                raise OSError(f"{sys.executable} {script} ended at once")
        return process


def _end(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(BrokenPipeError), process:  # Leaving closes its pipes, and waits for it.
        process.kill()
