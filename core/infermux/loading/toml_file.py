"""Reads a TOML file, and says how to mend one that an editor or a paste has spoilt."""

import re
import tomllib
from pathlib import Path
from typing import Any

from infermux.contract.errors import ConfigError

_MOST_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    if len(text) > _MOST_BYTES:
        raise ConfigError(f"{path} is over the 1 MiB that a config file may be.")
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, as UTF-16 text does. Save it as UTF-8.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise ConfigError(f"{path} is not valid TOML: {error}: {line!r:.200}. {_toml_hint(line)}") from None


def _toml_hint(line: str) -> str:
    hints = {
        "[“”‘’]": 'Use straight quotes ("), not curly ones.',
        "[\u00a0\u2000-\u200f\u202f\u3000\ufeff]": "That line holds a non-breaking or invisible space.",
        r"\\": "Put a path with backslashes in 'single quotes'.",
        r"=\s*-?\d+,\d": "Write decimals with a point, as in 0.7.",
    }
    general = 'Write each key once, as key = "text", key = 0.7 or key = true; comments start with #.'
    return next((hint for pattern, hint in hints.items() if re.search(pattern, line)), general)
