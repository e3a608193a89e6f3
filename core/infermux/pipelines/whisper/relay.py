"""Passes to a streamer only those tokens that will stay in the transcript."""

from collections.abc import Sequence

from infermux.contract.protocols import Streamer
from infermux.pipelines.whisper.config import WhisperConfig, seconds
from infermux.pipelines.whisper.decoding import Span
from infermux.pipelines.whisper.metrics import Stopwatch


class Relay:
    """A window's first segment flows token by token. A later one may be cut, so it waits for its end."""

    def __init__(self, streamer: Streamer | None, config: WhisperConfig, watch: Stopwatch) -> None:
        self._streamer, self._config, self._watch = streamer, config, watch
        self._prompted = False
        self._prompt: list[int] = []
        self._window = (0.0, 0.0)
        self._sent = 0

    def begin_window(self, prompt: list[int], start: int, end: int) -> None:
        self._prompt, self._window, self._sent = prompt, (seconds(start), seconds(end)), 0

    def follow(self, tokens: Sequence[int]) -> None:
        """Take all of the window's tokens so far."""
        begin = self._config.timestamp_begin
        if len(tokens) < 2:
            return  # A lone timestamp is no segment yet.
        has_ended = tokens[-1] >= begin > tokens[-2]
        if has_ended or max(tokens[1:]) < begin:
            self._send(tokens)

    def end_window(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        """Send what is left of `spans`, so that each has exactly one timestamp at either end."""
        if spans and (kept := list(tokens[: spans[-1].stop]))[1:]:
            begin = self._config.timestamp_begin
            if kept[-1] < begin:
                kept.append(begin + spans[-1].end)
            elif kept[-2] >= begin:
                kept.pop()
            self._send(kept)

    def close(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def _send(self, tokens: Sequence[int]) -> None:
        if self._streamer is None:
            return
        with self._watch.timing("caller"):
            if not self._prompted:
                self._prompted = True
                self._streamer.put(list(self._prompt))
            if not self._sent and hasattr(self._streamer, "put_window"):
                self._streamer.put_window(*self._window)
            for token in tokens[self._sent :]:
                self._streamer.put([token])
            self._sent = len(tokens)
