"""Reads texts from lines or from JSON Lines. A file of any size takes little memory."""

import io
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, TextIO

import attrs

from infermux.cli.terminal import note
from infermux.contract.errors import InputError, reraised_as

_MOST_CHARACTERS = 1 << 24
# A run ends at whichever comes first.
_RUN_TEXTS, _RUN_CHARACTERS = 2048, 1 << 22
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(["{]|$))')
_JQ = "If the file is one JSON array, rewrite it with: jq -c '.[]'. If it is plain text, add: --format lines"


class Format(StrEnum):
    LINES = "lines"
    JSONL = "jsonl"


_BY_SUFFIX = {".txt": Format.LINES} | dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSONL)


@attrs.frozen(kw_only=True)
class Record:
    line: int
    text: str
    #: The whole object, which is handed on to the output.
    fields: dict[str, Any]


class Records:
    """They are all checked at once, so that a bad line is reported before the model loads."""

    def __init__(self, file: TextIO, name: str, format: Format | None, field: str) -> None:
        self._file, self.name, self._field = file, name, field
        first = next((line for _, line in self._lines() if line.strip()), None)
        if first is None:
            raise InputError(f"{name} is empty. Give one text a line.")
        self._is_json = format == Format.JSONL if format else bool(_JSON_START.match(first))
        self.count = sum(1 for _ in self)

    def __iter__(self) -> Iterator[Record]:
        """A blank line among plain texts is an empty text, so that results keep their lines' numbers."""
        last = 0
        for number, line in self._lines():
            if not line.strip():
                continue
            if self._is_json:
                yield self._parse(number, line)
                continue
            for place, text in enumerate(itertools.chain(itertools.repeat("", number - last - 1), [line]), 1):
                yield Record(line=last + place, text=text, fields={self._field: text})
            last = number

    def runs(self) -> Iterator[list[Record]]:
        run: list[Record] = []
        characters = 0
        for record in self:
            run.append(record)
            if (characters := characters + len(record.text)) > _RUN_CHARACTERS or len(run) == _RUN_TEXTS:
                yield run
                run, characters = [], 0
        if run:
            yield run

    def fault(self, line: int, problem: str) -> InputError:
        return InputError(f"Line {line:,} of {self.name} {problem}")

    def _lines(self) -> Iterator[tuple[int, str]]:
        with reraised_as(InputError, f"Cannot read {self.name}"):
            self._file.seek(0)
            for number, line in enumerate(iter(lambda: self._file.readline(_MOST_CHARACTERS), ""), 1):
                if len(line) == _MOST_CHARACTERS:
                    raise self.fault(number, f"is over the limit of {_MOST_CHARACTERS:,} characters.")
                if re.search("[\0\ud800-\udfff]", line):
                    raise self.fault(number, "is not UTF-8 text. Save the file as UTF-8.")
                yield number, line.removeprefix("\ufeff").removesuffix("\n")

    def _parse(self, number: int, line: str) -> Record:
        try:
            given = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise self.fault(number, f"is not JSON ({getattr(error, 'msg', 'too large')}). {_JQ}") from None
        fields = {self._field: given} if isinstance(given, str) else given
        if not isinstance(fields, dict):
            raise self.fault(number, f"is neither a JSON object nor a text in quotes. {_JQ}")
        if not isinstance(text := fields.get(self._field), str):
            others = ", ".join(name for name, value in fields.items() if isinstance(value, str))
            remedy = f" Set --field to one of: {others:.200}." if others else ""
            raise self.fault(number, f"has no text in the field '{self._field}'.{remedy}")
        return Record(line=number, text=text, fields=fields)


@contextmanager
def open_records(source: Path, format: Format | None, field: str) -> Iterator[Records]:
    """`-` is standard input."""
    name = "standard input" if source == Path("-") else str(source)
    with ExitStack() as stack:
        with reraised_as(InputError, f"Cannot read {name}"):
            file: Any = sys.stdin.buffer if source == Path("-") else stack.enter_context(source.open("rb"))
            if file.isatty():
                note(
                    f"Type one text a line, and end with {'Ctrl-Z' if sys.platform == 'win32' else 'Ctrl-D'}."
                )
            if not file.seekable() or file.tell():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            file.seek(0)
            text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")
        yield Records(text, name, format or _BY_SUFFIX.get(source.suffix.lower()), field)
