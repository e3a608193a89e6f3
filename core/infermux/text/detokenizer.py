"""Turns tokens into text as they come, in linear time and never half a character."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
# A character has at most four bytes, so this many tokens without a new one are not UTF-8.
_GIVE_UP_AFTER = 12
#: How many earlier tokens can matter to the next one's text.
CONTEXT_TOKENS = 12


class Detokenizer:
    """Decodes a short window, because a token's text depends on its neighbours: spaces, and split bytes."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        """`context` holds earlier tokens, whose whole characters have been shown."""
        self._decode = decode
        self._window: list[int] = []
        for size in range(1, min(len(context), CONTEXT_TOKENS) + 1):
            self._window = list(context[-size:])
            if decode(self._window)[:1] not in ("", _REPLACEMENT):
                break
        # Byte-fallback decoders void a whole run of bytes while its last character is unfinished.
        prefixes = (self._window[:size] for size in range(len(self._window) + 1))
        self._shown = max(len(decode(prefix).rstrip(_REPLACEMENT)) for prefix in prefixes)
        self._fresh = 0  # Where in the window the tokens of the latest whole characters start.
        self._stalled = 0
        #: Whether the tokens so far end on a whole character.
        self.settled = True

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        self._stalled = 0 if len(whole) > self._shown else self._stalled + 1
        if self._stalled > _GIVE_UP_AFTER:
            whole = text
        new = whole[self._shown :]
        self.settled = whole == text
        if not self.settled:
            self._shown += len(new)
        elif new:
            del self._window[: self._fresh]
            self._fresh = len(self._window)
            self._shown = len(self._decode(self._window))
            self._stalled = 0
        elif self._is_skipped(token):
            self._window.pop()  # Or a long run of control tokens would fill the window.
        return new

    def flush(self, *, cut_short: bool = False) -> str:
        """U+FFFD for bytes that never became a character, unless `cut_short` and more could have come."""
        if cut_short and not (self._window and self._is_skipped(self._window[-1])):
            return ""
        text = self._decode(self._window)
        new, self._shown = text[self._shown :], len(text)
        return new

    def _is_skipped(self, token: int) -> bool:
        return not self._decode([token, token])  # Twice, because a lone first space is stripped.
