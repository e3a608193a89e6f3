"""The streamer that follows a transcription's words and times."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from infermux.contract.errors import ConfigError
from infermux.text.streamer import TextStreamer, flat_ids


class WhisperTextStreamer(TextStreamer):
    """A `TextStreamer`, with its options, in which timestamp tokens open and close chunks in turn.

    Timestamps never appear in the text, and all of a chunk's text is handed out before `on_chunk_end`.
    """

    _window: tuple[float, float]
    _prompted: bool
    _in_chunk: bool
    _trims: bool

    def __init__(
        self,
        tokenizer: Any,
        *,
        on_chunk_start: Callable[[float], object] | None = None,
        on_chunk_end: Callable[[float], object] | None = None,
        on_finalize: Callable[[], object] | None = None,
        time_precision: float = 0.02,
        **options: Any,
    ) -> None:
        if not hasattr(tokenizer, "timestamp_begin"):
            raise ConfigError("This tokenizer has no timestamp_begin. Give a transcriber's tokenizer.")
        super().__init__(tokenizer, **options)
        self.on_chunk_start, self.on_chunk_end, self.on_finalize = on_chunk_start, on_chunk_end, on_finalize
        self.time_precision = time_precision
        self._reset()

    def put_window(self, start: float, end: float) -> None:
        """Take the part of the recording, in seconds, that the next timestamps lie in and count from."""
        self._trims |= self._window[1] == math.inf  # A transcript's text has no leading space.
        self._window = (start, end)

    def put(self, token_ids: Any) -> None:
        ids, begin = flat_ids(token_ids), self.tokenizer.timestamp_begin
        is_prompt, self._prompted = not self._prompted, True
        for are_times, run in itertools.groupby(ids, lambda token: token >= begin):
            if are_times:
                for token in run:
                    self._put_timestamp(token)
            else:
                if self._detokenizer is None and not is_prompt:
                    super().put([])  # There was no prompt, and this text must not be taken for one.
                super().put(list(run))
            is_prompt = False

    def put_text(self, text: str) -> None:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        super().put_text(text)

    def end(self) -> None:
        self._reset()
        super().end()
        if self.on_finalize:
            self.on_finalize()

    def _put_timestamp(self, token: int) -> None:
        if self.token_callback_function:
            self.token_callback_function([token])
        if self._word:
            word, self._word = self._word, ""
            self.on_finalized_text(word, stream_end=False)
        start, end = self._window
        time = round(min(start + (token - self.tokenizer.timestamp_begin) * self.time_precision, end), 3)
        self._in_chunk = not self._in_chunk
        if callback := self.on_chunk_start if self._in_chunk else self.on_chunk_end:
            callback(time)

    def _reset(self) -> None:
        self._window = (0.0, math.inf)
        self._prompted = self._in_chunk = self._trims = False
