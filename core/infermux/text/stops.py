"""Holds text back until it cannot be the start of a stop string."""

from collections.abc import Sequence

import attrs


@attrs.frozen(kw_only=True)
class Release:
    """Whole tokens with their text, and at a stop the `remainder` cut from the token that follows."""

    text: str = ""
    token_ids: Sequence[int] = ()
    remainder: str = ""
    stopped: bool = False
    #: At a stop, how many characters were cut: the stop string, and what came with it.
    dropped: int = 0


class StopGate:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._text = ""
        self._tokens: list[int] = []
        # The (characters, tokens) held at each point where both end together.
        self._boundaries: list[tuple[int, int]] = []

    def push(self, token: int, text: str, *, settled: bool = True) -> Release:
        """Take a token with the text it completed; it is not `settled` if it ends inside a character."""
        if settled and not self._stops and not self._tokens:
            return Release(text=text, token_ids=(token,))
        self._text += text
        self._tokens.append(token)
        if settled:
            self._boundaries.append((len(self._text), len(self._tokens)))
        if found := [at for stop in self._stops if (at := self._text.find(stop)) >= 0]:
            before = self._text[: min(found)]
            dropped = len(self._text) - len(before)
            release = self._release(len(before))
            return attrs.evolve(release, remainder=before[len(release.text) :], stopped=True, dropped=dropped)
        return self._release(self._safe_length())

    def flush(self) -> Release:
        """Everything, since the reply has ended without a stop string."""
        self._boundaries.append((len(self._text), len(self._tokens)))
        return self._release(len(self._text))

    def _safe_length(self) -> int:
        for start in range(len(self._text) if self._stops else 0):
            if any(stop.startswith(self._text[start:]) for stop in self._stops):
                return start
        return len(self._text)

    def _release(self, length: int) -> Release:
        characters, tokens = max((b for b in self._boundaries if b[0] <= length), default=(0, 0))
        release = Release(text=self._text[:characters], token_ids=self._tokens[:tokens])
        self._text = self._text[characters:]
        del self._tokens[:tokens]
        self._boundaries = [(c - characters, t - tokens) for c, t in self._boundaries if t > tokens]
        return release
