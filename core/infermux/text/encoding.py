"""Encodes text that continues other tokens, and keeps users' text apart from control tokens."""

import itertools
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from infermux.contract.protocols import Tokenizer

# Stands for a control token's spelling inside a user's text. The random part cannot be forged.
_MARK = f"\ufdd0{secrets.randbelow(10**12)}\ufdd1"
_ESCAPED = re.compile(f"{_MARK}([0-9]+)\ufdd1")


def control_text(tokenizer: Tokenizer, token: int) -> str:
    """The spelling of a control token, and nothing for any other token."""
    return "" if tokenizer.decode([token]) else tokenizer.decode([token], skip_special_tokens=False)


def decoder_with(
    tokenizer: Tokenizer, controls: Mapping[str, int], *, is_exact: bool = False
) -> Callable[[list[int]], str]:
    """`decode`, which skips control tokens, but spells out `controls`.

    If it `is_exact`, it keeps the first space that SentencePiece strips, which a grammar has counted.
    """
    plain = _with_first_space(tokenizer) if is_exact else tokenizer.decode
    shown = {token: text for text, token in controls.items()}

    def decode(ids: list[int]) -> str:
        runs = itertools.groupby(ids, shown.__contains__)
        return "".join(
            "".join(shown[token] for token in run) if is_shown else plain(list(run)) for is_shown, run in runs
        )

    return decode if shown else plain


def _with_first_space(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    probe = tokenizer.encode(" a")
    if b"".join(map(tokenizer.token_bytes, probe)) == tokenizer.decode(probe).encode():
        return tokenizer.decode

    def decode(ids: list[int]) -> str:
        first = next((tokenizer.token_bytes(token) for token in ids if tokenizer.decode([token, token])), b"")
        return " " * first.startswith(b" ") + tokenizer.decode(ids)

    return decode


def encode_after(tokenizer: Tokenizer, previous: int | None, text: str, *, special: bool = True) -> list[int]:
    """The ids of `text` where it follows the token `previous`, or starts a prompt.

    SentencePiece puts a space before whatever it encodes, so this encodes behind an anchor and drops it.
    """
    if previous is not None and text:
        control = control_text(tokenizer, previous) if special else ""
        for anchor in (control, "\n", "\x01"):
            if lead := tokenizer.encode(anchor, special=special):
                ids = tokenizer.encode(anchor + text, special=special)
                if ids[: len(lead)] == lead:
                    return ids[len(lead) :]
    return tokenizer.encode(text, special=special)


def escape(tokenizer: Tokenizer, text: str, keep: Collection[str] = ()) -> str:
    """`text`, with what would be read as control tokens, but for `keep`, hidden until `encode_escaped`."""
    controls = {name: token for name, token in controls_in(tokenizer, text).items() if name not in keep}
    if not controls:
        return text
    return _any_of(controls).sub(lambda match: f"{_MARK}{controls[match[0]]}\ufdd1", text)


def escape_all(tokenizer: Tokenizer, value: Any) -> Any:
    """`escape` for each text in a JSON value."""
    if isinstance(value, Mapping):
        return {escape_all(tokenizer, key): escape_all(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_all(tokenizer, item) for item in value]
    return escape(tokenizer, value) if isinstance(value, str) else value


def encode_escaped(tokenizer: Tokenizer, previous: int | None, text: str) -> list[int]:
    """`encode_after`, with what `escape` hid as plain text."""
    if _MARK not in text:
        return encode_after(tokenizer, previous, text)
    controls = controls_in(tokenizer, text)
    ids: list[int] = []
    for piece in _any_of(controls).split(text) if controls else [text]:
        last = ids[-1] if ids else previous
        if piece in controls:
            ids.append(controls[piece])
        else:
            plain = _ESCAPED.sub(lambda match: control_text(tokenizer, int(match[1])), piece)
            ids += encode_after(tokenizer, last, plain, special=plain == piece)
    return ids


def controls_in(tokenizer: Tokenizer, text: str) -> dict[str, int]:
    """The control tokens that `text` spells, by their spelling."""
    spellings = {control_text(tokenizer, token): token for token in set(tokenizer.encode(text))}
    return {spelling: token for spelling, token in spellings.items() if spelling}


def _any_of(spellings: dict[str, int]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})")
