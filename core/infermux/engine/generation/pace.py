"""How far speculation guesses."""

_LONGEST_PAUSE = 32


class Pace:
    """After a miss it guesses less far, and pauses if guessing has not paid."""

    def __init__(self, most: int) -> None:
        self._most = self._length = most
        self._pause = self._last_pause = 0
        self._plain_seconds = 0.0  # A step without drafts, once one has been seen.
        self._tokens, self._seconds = 0, 0.0  # Of the steps with drafts since the last miss.

    @property
    def length(self) -> int:
        return 0 if self._pause else self._length

    def record(self, *, drafted: int, accepted: int, seconds: float) -> None:
        if not drafted:
            self._pause = max(0, self._pause - 1)
            self._plain_seconds = (seconds + (self._plain_seconds or seconds)) / 2
            return
        self._tokens, self._seconds = self._tokens + accepted + 1, self._seconds + seconds
        if accepted == drafted:
            self._length = min(self._most, 2 * self._length)
            return
        self._length = min(self._most, max(accepted + 1, self._length // 2))
        # A lone token saved no step, even if a stall has made plain steps look slow.
        has_paid = self._tokens > 1 and self._seconds < self._tokens * self._plain_seconds
        self._pause = self._last_pause = 0 if has_paid else min(2 * self._last_pause or 1, _LONGEST_PAUSE)
        self._tokens, self._seconds = 0, 0.0
