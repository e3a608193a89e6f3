"""Ends a reply's thoughts once they have used their budget."""

from collections import deque

from infermux.contract.protocols import Tokenizer
from infermux.text.encoding import encode_after
from infermux.text.reading.buffer import ReplyBuffer


class ThinkingBudget:
    """For one candidate. It writes the marker that closes the thoughts, in the model's place."""

    def __init__(self, tokens: int, closing: str, tokenizer: Tokenizer, buffer: ReplyBuffer) -> None:
        self._left = tokens
        self._closing = closing
        self._tokenizer = tokenizer
        self._buffer = buffer
        self._forced: deque[int] = deque()

    def next_token(self, previous: int, *, is_settled: bool) -> int | None:
        """The token that must come next, if any. Unless the text `is_settled`, it ends inside a character."""
        if not self._forced and self._buffer.is_thinking:
            if self._left <= 0 and is_settled:
                self._forced += encode_after(self._tokenizer, previous, self._unwritten())
            self._left -= 1
        return self._forced.popleft() if self._forced else None

    def _unwritten(self) -> str:
        """The model may have begun to close them itself."""
        written, marker = self._buffer.undecided, self._closing.lstrip()
        return (
            marker[len(written.lstrip()) :]
            if written and marker.startswith(written.lstrip())
            else self._closing
        )
