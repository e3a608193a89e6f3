"""A loaded Whisper model."""

import re
import time
from contextlib import ExitStack, closing
from typing import Literal, get_args

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ClosedError, ConfigError, UnsupportedFeatureError
from infermux.contract.protocols import Streamer
from infermux.media.audio import Audio, open_audio
from infermux.pipelines.base import Pipeline, milliseconds_since
from infermux.pipelines.whisper.config import SAMPLE_RATE, WhisperConfig
from infermux.pipelines.whisper.features import Windows
from infermux.pipelines.whisper.metrics import Stopwatch
from infermux.pipelines.whisper.network import DECODER_FILE, ENCODER_FILE, Listener, convert
from infermux.pipelines.whisper.relay import Relay
from infermux.pipelines.whisper.tokenizer import WhisperTokenizer
from infermux.pipelines.whisper.transcript import Transcript
from infermux.pipelines.whisper.transcription import Transcription

Task = Literal["transcribe", "translate"]
_LONGEST_TOKEN = 32  # In characters.


class Transcriber(Pipeline):
    """Turns speech into text. Calls from several threads take turns, step by step."""

    def __init__(self, request: LoadRequest) -> None:
        if request.settings.weights not in ("auto", "float32"):
            raise UnsupportedFeatureError(
                f"weights='{request.settings.weights}' was asked for, but Whisper runs in float32. "
                "Leave weights out, and choose a smaller model to save memory."
            )
        super().__init__(request)
        self._config = WhisperConfig.read(request.model)
        folder = convert(request, self._config)
        started = time.perf_counter()
        self.tokenizer = WhisperTokenizer(request.model, self._config)
        with ExitStack() as stack:
            self._encoder = stack.enter_context(request.load_graph(folder / ENCODER_FILE))
            self._decoder = stack.enter_context(request.load_graph(folder / DECODER_FILE))
            self._graphs = stack.pop_all()
        self._load_time = milliseconds_since(started)
        self._closed = False

    @property
    def languages(self) -> list[str]:
        """The codes that `language` takes."""
        return sorted(self._config.languages or ["en"])

    def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        task: Task = "transcribe",
        word_timestamps: bool = False,
        streamer: Streamer | None = None,
        *,
        sample_rate: int | None = None,
        prompt: str | None = None,
        temperature: float = 0,
    ) -> Transcript:
        """`audio` is an audio or video file, or samples at `sample_rate` (default: 16,000).

        `language` is detected unless given. The task `translate` writes English. An exception from the
        streamer ends the call. `prompt` is text that seems to come before, and so guides names and style.
        """
        if streamer is not None and not isinstance(streamer, Streamer):
            raise ConfigError(f"A streamer needs the methods put and end, which {streamer!r:.80} lacks.")
        if not isinstance(temperature, int | float) or not 0 <= temperature <= 2:
            raise ConfigError(f"temperature must be a number from 0 to 2, not {temperature!r:.40}.")
        config, watch = self._config, Stopwatch()
        with closing(Relay(streamer, config, watch)) as relay:
            self._require_able(task, word_timestamps)
            language = self._language_code(language)
            with open_audio(audio, SAMPLE_RATE, sample_rate=sample_rate) as blocks:
                return Transcription(
                    config=config,
                    tokenizer=self.tokenizer,
                    listener=Listener(self._encoder, self._decoder, config, watch),
                    windows=Windows(blocks, config.max_source_positions),
                    relay=relay,
                    watch=watch,
                    language=language,
                    task=task,
                    word_timestamps=word_timestamps,
                    context=self._context(prompt),
                    temperature=temperature,
                ).run(self._load_time)

    def close(self) -> None:
        self._closed = True
        self._graphs.close()

    def _require_able(self, task: str, word_timestamps: bool) -> None:
        if self._closed:
            raise ClosedError("The transcriber is closed. Load another.")
        if task not in get_args(Task):
            raise ConfigError(f"task must be 'transcribe' or 'translate', not {task!r:.80}.")
        if task == "translate" and not self._config.languages:
            raise UnsupportedFeatureError(
                f"{self.model} knows only English, so it cannot translate. Choose a multilingual model."
            )
        if word_timestamps and not self._config.alignment_heads:
            raise UnsupportedFeatureError(
                f"{self.model} cannot time words: its generation_config.json names no alignment_heads of "
                "its decoder. Copy them from the Whisper model that it was tuned from."
            )

    def _context(self, prompt: str | None) -> list[int]:
        """As in Whisper's own code, the prompt's end may fill half of the decoder's window."""
        if not isinstance(prompt, str | None):
            raise ConfigError(f"prompt must be text, not {prompt!r:.40}.")
        if not prompt or not prompt.strip():
            return []
        room = self._config.max_target_positions // 2 - 1
        tokens = self.tokenizer.encode(" " + prompt.strip()[-room * _LONGEST_TOKEN :], special=False)
        text = [token for token in tokens if token < self._config.eos_token_id]
        return [self._config.context_token_id, *text[-room:]]

    def _language_code(self, language: str | None) -> str | None:
        """It may be spelt `de`, `de-AT` or `<|de|>`."""
        if language is None:
            return None if self._config.languages else "en"
        code = re.split("[-_]", str(language).strip("<|>").lower())[0]
        if code not in self.languages:
            raise ConfigError(
                f"{self.model} knows no language {language!r:.40}. Leave it out to have it detected, or give "
                f"one of these codes: {', '.join(self.languages)}."
            )
        return code
