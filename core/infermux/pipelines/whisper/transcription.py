"""One recording, window by window."""

import math
import zlib

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.contract.protocols import Floats
from infermux.pipelines.whisper.alignment import split_words, token_ends
from infermux.pipelines.whisper.config import TICK, WhisperConfig, seconds
from infermux.pipelines.whisper.decoding import Span, log_sum_exp, restrict, split
from infermux.pipelines.whisper.features import Windows, log_mel
from infermux.pipelines.whisper.metrics import Stopwatch
from infermux.pipelines.whisper.network import Listener
from infermux.pipelines.whisper.pauses import next_sound, sounding_ticks, without_pauses
from infermux.pipelines.whisper.relay import Relay
from infermux.pipelines.whisper.tokenizer import WhisperTokenizer
from infermux.pipelines.whisper.transcript import Segment, Transcript, Word

# Whisper's own thresholds. A window has no speech if the model says so, and then is unsure or repeats itself.
_NO_SPEECH_PROBABILITY, _SURE_LOGPROB, _REPETITIVE_RATIO = 0.6, -1.0, 2.4
# A few words say little of their language, so it changes only for one that is ten times as likely.
_NEW_LANGUAGE_LOG_ODDS = math.log(10)
# Sound after a window's last segment, of a second or more, may be speech in another language.
_UNHEARD_TICKS = 50
# Of two languages in one window, the model may write neither. Windows over 10 s are then halved.
_HALVED_TICKS = 500


@attrs.define(kw_only=True)
class _Window:
    sounding: NDArray[np.bool_]
    no_speech_probability: float
    language: str
    #: What the decoder was fed before its first token.
    prompt_length: int = 0
    #: Without the end token.
    tokens: list[int] = attrs.Factory(list)
    logprobs: list[float] = attrs.Factory(list)

    @property
    def ticks(self) -> int:
        return len(self.sounding)

    @property
    def is_doubtful(self) -> bool:
        return self.no_speech_probability > _NO_SPEECH_PROBABILITY

    @property
    def mean_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)


@attrs.define(kw_only=True)
class Transcription:
    config: WhisperConfig
    tokenizer: WhisperTokenizer
    listener: Listener
    windows: Windows
    relay: Relay
    watch: Stopwatch
    #: If unset, it is detected in each window.
    language: str | None
    task: str
    word_timestamps: bool
    #: The tokens that every window takes for the text before it, with their marker.
    context: list[int]
    temperature: float
    _segments: list[Segment] = attrs.Factory(list)
    _words: list[Word] = attrs.Factory(list)
    _input_tokens: int = 0
    #: Of each window that surely had speech.
    _languages: list[str] = attrs.Factory(list)
    _latest_language: str | None = None
    #: The recording's tick up to which the last window heard sound that it had no words for.
    _passed_over: int = 0
    _random: np.random.Generator = attrs.Factory(np.random.default_rng)

    def run(self, load_time: float) -> Transcript:
        most_ticks = whole = self.config.max_source_positions
        while (sounding := self._hear_window(most_ticks)) is not None:
            done = self._transcribe_window(sounding)
            self.windows.advance(done)
            most_ticks = whole if done else len(sounding) // 2
        with self.watch.timing("detokenizing"):
            text = self.tokenizer.decode([token for part in self._segments for token in part.token_ids])
        return Transcript(
            text=text.strip(),
            language=self.language or next(iter(self._languages), self._latest_language),
            duration=self.windows.seconds_read,
            segments=self._segments,
            words=self._words,
            metrics=self.watch.metrics(load_time, self._input_tokens, self.windows.seconds_read),
        )

    def _hear_window(self, most_ticks: int) -> NDArray[np.bool_] | None:
        """Which ticks of the next window have sound, if there is one."""
        with self.watch.timing("features"):
            if (samples := self.windows.next_audible()) is None:
                return None
            samples = samples[: most_ticks * TICK]
            features = log_mel(samples, self.config.num_mel_bins, self.config.max_source_positions)
            sounding = sounding_ticks(samples)
        self.listener.hear(features)
        return sounding

    def _transcribe_window(self, sounding: NDArray[np.bool_]) -> int:
        """Gives the ticks that are done with: 0 if the window's first half should be heard by itself."""
        config = self.config
        logits = self.listener.feed(config.decoder_start_token_id)
        window = _Window(
            sounding=sounding,
            no_speech_probability=math.exp(logits[config.no_speech_token_id] - log_sum_exp(logits)),
            language=self.language or self._detect_language(logits),
        )
        passed_over, self._passed_over = self._passed_over - self.windows.tick, 0
        if passed_over > 0 and (window.is_doubtful or window.language == self._latest_language):
            return min(passed_over, window.ticks)
        self._decode(window, self._feed_prompt(window, logits))
        if window.is_doubtful and self._is_imagined(window):
            return window.ticks
        if len(window.tokens) < 2:
            is_mixed = self.language is None and not window.is_doubtful and window.ticks > _HALVED_TICKS
            return 0 if is_mixed else window.ticks
        self._latest_language = window.language
        if not window.is_doubtful:
            self._languages.append(window.language)
        spans, done = split(window.tokens, config.timestamp_begin, window.ticks)
        self.relay.end_window(window.tokens, spans)
        self._add_segments(window, spans)
        if self.word_timestamps:
            with self.watch.timing("words"):
                self._add_words(window, spans)
        if self.language is None and sounding[spans[-1].end : done].sum() >= _UNHEARD_TICKS:
            self._passed_over, done = self.windows.tick + done, next_sound(spans[-1].end, sounding)
        return min(done, window.ticks)

    def _detect_language(self, logits: Floats) -> str:
        scores = {code: float(logits[token]) for code, token in self.config.languages.items()}
        if self._languages:
            scores[self._languages[-1]] += _NEW_LANGUAGE_LOG_ODDS
        return max(scores, key=scores.__getitem__)

    def _feed_prompt(self, window: _Window, logits: Floats) -> Floats:
        """`logits` follow the start token, which has been fed."""
        config = self.config
        with self.watch.timing("tokenizing"):
            languages = config.languages
            choices = [languages[window.language], config.task_to_id[self.task]] if languages else []
            prompt = [config.decoder_start_token_id, *choices]
        if self.context:
            self.listener.forget_tokens()
        for token in [*self.context, *prompt] if self.context else choices:
            logits = self.listener.feed(token)
        window.prompt_length = len(self.context) + len(prompt)
        self._input_tokens += window.prompt_length
        self.relay.begin_window(prompt, self.windows.tick, self.windows.tick + window.ticks)
        return logits

    def _decode(self, window: _Window, logits: Floats) -> None:
        while True:
            allowed = restrict(logits, window.tokens, self.config)
            noise = self.temperature * self._random.gumbel(size=len(allowed)) if self.temperature else None
            token = int((allowed if noise is None else allowed + noise).argmax())
            window.logprobs.append(float(allowed[token]) - log_sum_exp(allowed))
            self.watch.count_token()
            if token == self.config.eos_token_id:
                return
            window.tokens.append(token)
            if not window.is_doubtful:
                self.relay.follow(window.tokens)
            if window.prompt_length + len(window.tokens) == self.config.max_target_positions:
                return
            logits = self.listener.feed(token)

    def _is_imagined(self, window: _Window) -> bool:
        return self._compression_ratio(window) > _REPETITIVE_RATIO or window.mean_logprob < _SURE_LOGPROB

    def _compression_ratio(self, window: _Window) -> float:
        text = self.tokenizer.decode(window.tokens).encode()
        return len(text) / len(zlib.compress(text))

    def _add_segments(self, window: _Window, spans: list[Span]) -> None:
        ratio = self._compression_ratio(window)
        for span in spans:
            ids = window.tokens[span.first : span.stop]
            with self.watch.timing("detokenizing"):
                text = self.tokenizer.decode(ids).strip()
            if text:
                segment = Segment(
                    start=self._time(span.start, window),
                    end=self._time(span.end, window),
                    text=text,
                    token_ids=ids,
                    language=window.language,
                    seek=2 * self.windows.tick,
                    avg_logprob=window.mean_logprob,
                    no_speech_prob=window.no_speech_probability,
                    compression_ratio=ratio,
                )
                self._segments.append(segment)

    def _add_words(self, window: _Window, spans: list[Span]) -> None:
        config = self.config
        heads = (self.listener.attention(*head, window.prompt_length) for head in config.alignment_heads)
        ends = token_ends((head[:, : window.ticks] for head in heads), config.median_filter_width)
        ends.append(ends[-1])  # A token that filled the window was never fed.
        written = "en" if self.task == "translate" else window.language
        for span in spans:
            for word in split_words(window.tokens[span.first + 1 : span.stop], self.tokenizer, written):
                aligned = (ends[span.first + word.first], ends[span.first + 1 + word.last])
                first, last = (min(max(tick, span.start), span.end) for tick in aligned)
                first, last = without_pauses(first, last, window.sounding)
                # Windows overlap where a segment was cut, and words must stay in order across them.
                start = max(self._time(first, window), self._words[-1].end if self._words else 0.0)
                end = max(self._time(last, window), start)
                self._words.append(Word(start=start, end=end, text=word.text.strip()))

    def _time(self, tick: int, window: _Window) -> float:
        return seconds(self.windows.tick + min(tick, window.ticks))
