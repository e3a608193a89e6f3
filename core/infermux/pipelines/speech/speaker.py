"""Speaks text with a Piper voice, a sentence at a time."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import InferenceError, InputError, ModelError
from infermux.contract.fields import parse, setting
from infermux.contract.graph import Arrays
from infermux.contract.protocols import Floats
from infermux.pipelines.base import Pipeline, milliseconds_since
from infermux.pipelines.speech.espeak import espeak_phonemes
from infermux.pipelines.speech.markdown import spoken_words
from infermux.pipelines.speech.metrics import Text2SpeechPerfMetrics
from infermux.pipelines.speech.sentences import sentences
from infermux.pipelines.speech.speech import Speech
from infermux.pipelines.speech.voice import Phonemizer, Voice

#: For `speak`, which holds all of its samples: nearly an hour of speech.
MAX_CHARACTERS = 50_000
_PAUSE_SECONDS = 0.2
# Each sentence is brought to this peak, as in Piper, but with room for resampling's overshoot.
_PEAK = 0.9
_QUIETEST_PEAK = 0.01


@attrs.frozen(kw_only=True)
class SpeechOptions:
    """What `speak` and `stream` take."""

    speed: float = setting(1.0, "Above 1 is faster, at the same pitch.", minimum=0.25, maximum=4)
    variation: float = setting(1.0, "Scales the voice's randomness; 0 repeats exactly.", minimum=0, maximum=2)
    speaker: str | None = setting(None, "A name, where the voice has several. Default: the first.")
    markdown: bool = setting(False, "The text is Markdown, as chat replies are: speak only its words.")


@attrs.frozen(kw_only=True, eq=False)
class _Manner:
    inputs: Arrays
    pause: Floats
    is_markdown: bool


@attrs.frozen(kw_only=True, eq=False)
class _Sentence:
    text: str
    samples: Floats
    phonemes: int
    # In milliseconds.
    phonemizing: float
    in_runtime: float
    whole: float


class Speaker(Pipeline):
    """A loaded voice. Threads may share it, and take turns by sentence."""

    def __init__(self, request: LoadRequest) -> None:
        started = time.perf_counter()
        super().__init__(request)
        #: `phonemizer(words, language)` gives a clause in IPA. Replace it to do without espeak-ng.
        self.phonemizer: Phonemizer = espeak_phonemes
        self._voice = Voice.beside(request.model.path)
        self.sample_rate = self._voice.sample_rate
        self.speakers = tuple(self._voice.speakers)
        self._graph = request.load_graph(request.model.path)
        expected = self._voice.phoneme_inputs("") | self._voice.manner_inputs(1, 1, None)
        if self._graph.inputs.keys() != expected.keys():
            self.close()
            raise ModelError(
                f"{request.model.path} takes {', '.join(self._graph.inputs)}, but the Piper voice that its "
                f"JSON file describes takes {', '.join(expected)}. Fetch both files of one voice."
            )
        self._load_time = milliseconds_since(started)

    def speak(self, text: str | Iterable[str], speed: float = 1.0, **options: Any) -> Speech:
        """All of `text`, which may come in pieces. `options` are `variation`, `speaker` and `markdown`."""
        manner = self._manner(speed, options)
        whole = ""
        for piece in _pieces(text):
            if len(whole := whole + piece) > MAX_CHARACTERS:
                raise InputError(
                    f"The text is over the {MAX_CHARACTERS:,} characters that are spoken at once. "
                    "Split it, or use the speaker's stream."
                )
        return self._speech(list(self._sentences([whole], manner)))

    def stream(self, text: str | Iterable[str], speed: float = 1.0, **options: Any) -> Iterator[Speech]:
        """`speak`, a sentence at a time and of any length. Nothing is computed before it is asked for."""
        manner = self._manner(speed, options)
        return (self._speech([sentence]) for sentence in self._sentences(_pieces(text), manner))

    def close(self) -> None:
        self._graph.close()

    def _manner(self, speed: float, options: dict[str, Any]) -> _Manner:
        asked = parse(SpeechOptions, {"speed": speed, **options}, "speech")
        return _Manner(
            inputs=self._voice.manner_inputs(asked.speed, asked.variation, asked.speaker),
            pause=np.zeros(round(_PAUSE_SECONDS * self.sample_rate / asked.speed), np.float32),
            is_markdown=asked.markdown,
        )

    def _sentences(self, pieces: Iterable[str], manner: _Manner) -> Iterator[_Sentence]:
        spoke = False
        for text in sentences(spoken_words(pieces) if manner.is_markdown else pieces):
            if sentence := self._say(text, manner):
                spoke = True
                yield sentence
        if not spoke:
            raise InputError(f"The text is empty, or holds nothing that {self.model} can pronounce.")

    def _say(self, text: str, manner: _Manner) -> _Sentence | None:
        started = time.perf_counter()
        if not (runs := self._voice.phonemes(text, self.phonemizer)):
            return None
        feeds = [manner.inputs | self._voice.phoneme_inputs(phonemes) for phonemes in runs]
        phonemizing = milliseconds_since(started)
        audio = next(iter(self._graph.outputs))
        parts = [self._graph.run(feed)[audio].ravel() for feed in feeds]
        in_runtime = milliseconds_since(started) - phonemizing
        samples = np.concatenate([*parts, manner.pause], dtype=np.float32)
        if not np.isfinite(peak := np.abs(samples).max()):
            raise InferenceError(f"{self.model} gave samples that are not numbers, on {self.backend}.")
        samples *= _PEAK / max(peak, _QUIETEST_PEAK)
        return _Sentence(
            text=text,
            samples=samples,
            phonemes=sum(map(len, runs)),
            phonemizing=phonemizing,
            in_runtime=in_runtime,
            whole=milliseconds_since(started),
        )

    def _speech(self, spoken: Sequence[_Sentence]) -> Speech:
        samples = np.concatenate([sentence.samples for sentence in spoken])
        metrics = Text2SpeechPerfMetrics.of_call(
            [(sentence.whole, sentence.in_runtime, sentence.phonemes) for sentence in spoken],
            load_time=self._load_time,
            num_input_tokens=sum(sentence.phonemes for sentence in spoken),
            num_generated_samples=len(samples),
        )
        metrics.raw.tokenization_durations.append(sum(sentence.phonemizing for sentence in spoken))
        metrics.raw.audio_durations.append(1000 * len(samples) / self.sample_rate)
        text = " ".join(sentence.text for sentence in spoken)
        return Speech(samples=samples, sample_rate=self.sample_rate, text=text, metrics=metrics)


def _pieces(text: str | Iterable[str]) -> Iterator[str]:
    several = isinstance(text, Iterable) and not isinstance(text, str | bytes)
    for piece in text if several else [text]:
        if not isinstance(piece, str):
            raise InputError(f"A speaker takes text, or an iterable of pieces of text, not {piece!r:.60}.")
        yield piece
