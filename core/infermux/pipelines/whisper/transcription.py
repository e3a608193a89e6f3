"""One recording, window by window."""

import math
import zlib

import attrs

from infermux.contract.protocols import Floats
from infermux.pipelines.whisper.alignment import split_words, token_ends
from infermux.pipelines.whisper.config import TICK, WhisperConfig, seconds
from infermux.pipelines.whisper.decoding import Span, log_sum_exp, restrict, split
from infermux.pipelines.whisper.features import Windows, log_mel
from infermux.pipelines.whisper.metrics import Stopwatch
from infermux.pipelines.whisper.network import Listener
from infermux.pipelines.whisper.relay import Relay
from infermux.pipelines.whisper.tokenizer import WhisperTokenizer
from infermux.pipelines.whisper.transcript import Segment, Transcript, Word

# Whisper's own thresholds. A window has no speech if the model says so, and then is unsure or repeats itself.
_NO_SPEECH_LOGPROB, _SURE_LOGPROB, _REPETITIVE_RATIO = math.log(0.6), -1.0, 2.4


@attrs.define(kw_only=True)
class Transcription:
    config: WhisperConfig
    tokenizer: WhisperTokenizer
    listener: Listener
    windows: Windows
    relay: Relay
    watch: Stopwatch
    #: If unset, that of the first window that surely has speech.
    language: str | None
    task: str
    word_timestamps: bool
    _segments: list[Segment] = attrs.Factory(list)
    _words: list[Word] = attrs.Factory(list)
    _input_tokens: int = 0
    _latest_language: str | None = None

    def run(self, load_time: float) -> Transcript:
        while (ticks := self._hear_window()) is not None:
            self.windows.advance(self._transcribe_window(ticks))
        with self.watch.timing("detokenizing"):
            text = self.tokenizer.decode([token for part in self._segments for token in part.token_ids])
        return Transcript(
            text=text.strip(),
            language=self.language or self._latest_language,
            duration=self.windows.seconds_read,
            segments=self._segments,
            words=self._words,
            metrics=self.watch.metrics(load_time, self._input_tokens, self.windows.seconds_read),
        )

    def _hear_window(self) -> int | None:
        """The ticks of the next window, if there is one."""
        with self.watch.timing("features"):
            if (samples := self.windows.next_audible()) is None:
                return None
            features = log_mel(samples, self.config.num_mel_bins, self.config.max_source_positions)
        self.listener.hear(features)
        return len(samples) // TICK

    def _transcribe_window(self, ticks: int) -> int:
        """Gives the ticks that are done with."""
        config = self.config
        logits = self.listener.feed(config.decoder_start_token_id)
        doubtful = logits[config.no_speech_token_id] - log_sum_exp(logits) > _NO_SPEECH_LOGPROB
        with self.watch.timing("tokenizing"):
            languages = config.languages
            language = self.language or max(languages, key=lambda code: logits[languages[code]])
            choices = [languages[language], config.task_to_id[self.task]] if languages else []
            prompt = [config.decoder_start_token_id, *choices]
        for token in choices:
            logits = self.listener.feed(token)
        self._input_tokens += len(prompt)
        self.relay.begin_window(prompt, self.windows.tick, self.windows.tick + ticks)
        tokens = self._decode(logits, config.max_target_positions - len(prompt), doubtful)
        if len(tokens) < 2:
            return ticks
        self._latest_language = language
        if not doubtful:
            self.language = language
        spans, done = split(tokens, config.timestamp_begin, ticks)
        self.relay.end_window(tokens, spans)
        self._add_segments(tokens, spans, ticks)
        if self.word_timestamps:
            with self.watch.timing("words"):
                self._add_words(tokens, spans, ticks, len(prompt), language)
        return min(done, ticks)

    def _decode(self, logits: Floats, room: int, doubtful: bool) -> list[int]:
        """The window's tokens without the end token, or none if it holds no speech."""
        tokens: list[int] = []
        logprobs = []
        while True:
            token = int(restrict(logits, tokens, self.config).argmax())
            if doubtful:
                logprobs.append(float(logits[token]) - log_sum_exp(logits))
            self.watch.count_token()
            if token == self.config.eos_token_id:
                break
            tokens.append(token)
            if not doubtful:
                self.relay.follow(tokens)
            if len(tokens) == room:
                break
            logits = self.listener.feed(token)
        return [] if doubtful and self._is_imagined(tokens, logprobs) else tokens

    def _is_imagined(self, tokens: list[int], logprobs: list[float]) -> bool:
        text = self.tokenizer.decode(tokens).encode()
        repeats = len(text) > _REPETITIVE_RATIO * len(zlib.compress(text))
        return repeats or sum(logprobs) / len(logprobs) < _SURE_LOGPROB

    def _add_segments(self, tokens: list[int], spans: list[Span], ticks: int) -> None:
        for span in spans:
            ids = tokens[span.first : span.stop]
            with self.watch.timing("detokenizing"):
                text = self.tokenizer.decode(ids).strip()
            if text:
                start, end = self._time(span.start, ticks), self._time(span.end, ticks)
                self._segments.append(Segment(start=start, end=end, text=text, token_ids=ids))

    def _add_words(self, tokens: list[int], spans: list[Span], ticks: int, skip: int, language: str) -> None:
        config = self.config
        heads = (self.listener.attention(*head, skip)[:, :ticks] for head in config.alignment_heads)
        ends = token_ends(heads, config.median_filter_width)
        ends.append(ends[-1])  # A token that filled the window was never fed.
        written = "en" if self.task == "translate" else language
        for span in spans:
            for word in split_words(tokens[span.first + 1 : span.stop], self.tokenizer, written):
                # Windows overlap where a segment was cut, and words must stay in order across them.
                earliest = self._words[-1].end if self._words else 0.0
                start = max(self._time(ends[span.first + word.first], ticks), earliest)
                end = max(self._time(ends[span.first + 1 + word.last], ticks), start)
                self._words.append(Word(start=start, end=end, text=word.text.strip()))

    def _time(self, tick: int, ticks: int) -> float:
        return seconds(self.windows.tick + min(tick, ticks))
