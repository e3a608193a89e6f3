"""What the JSON file beside a Piper voice says, and the graph's inputs that follow from it."""

import textwrap
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.fields import suggest
from infermux.contract.files import read_json
from infermux.pipelines.speech.sentences import clauses

#: Given a clause's words and the voice's language, gives their phonemes.
Phonemizer = Callable[[str, str], str]

_BEGIN, _PAD, _END = "^", "_", "$"
# Voices are trained on single sentences: past this they slur, and memory grows with the square.
_MOST_PHONEMES = 400


@attrs.frozen(kw_only=True)
class Voice:
    sample_rate: int = attrs.field(validator=attrs.validators.gt(0))
    #: As espeak-ng names it; `None` where the voice reads letters.
    language: str | None
    ids: Mapping[str, Sequence[int]]
    replacements: Mapping[str, Sequence[str]]
    #: Empty unless there are several.
    speakers: Mapping[str, int]
    noise_scale: float
    length_scale: float
    noise_w: float

    @classmethod
    def beside(cls, graph: Path) -> Self:
        path = graph.with_name(f"{graph.name}.json")
        if not path.is_file():
            raise ModelError(f"{graph} is not a Piper voice, or lacks the {path.name} that goes with it.")
        config = read_json(path)
        if (kind := config.get("phoneme_type", "espeak")) not in ("espeak", "text"):
            raise ModelError(f"{path} has phoneme_type '{kind}'. Choose a voice with 'espeak' or 'text'.")
        with reraised_as(ModelError, f"{path} does not describe a Piper voice"):
            ids, inference = config["phoneme_id_map"], config.get("inference", {})
            numbered = {str(number): number for number in range(config.get("num_speakers", 1))}
            return cls(
                sample_rate=int(config["audio"]["sample_rate"]),
                language=str(config["espeak"]["voice"]) if kind == "espeak" else None,
                ids={symbol: [int(n) for n in ids[symbol]] for symbol in (_BEGIN, _PAD, _END, *ids)},
                replacements=dict(config.get("phoneme_map") or {}),
                speakers=dict(config.get("speaker_id_map") or numbered) if len(numbered) > 1 else {},
                noise_scale=float(inference.get("noise_scale", 0.667)),
                length_scale=float(inference.get("length_scale", 1)),
                noise_w=float(inference.get("noise_w", 0.8)),
            )

    def phonemes(self, sentence: str, phonemizer: Phonemizer) -> list[str]:
        """Those that the voice knows, with the punctuation, in runs short enough to be spoken at once."""
        if self.language is None:
            spelt = sentence.casefold()
        else:
            spoken = [(phonemizer(words, self.language), mark) for words, mark in clauses(sentence)]
            spelt = " ".join(sounds + mark for sounds, mark in spoken if sounds)
        symbols = (
            new for old in unicodedata.normalize("NFD", spelt) for new in self.replacements.get(old, old)
        )
        known = "".join(s for s in symbols if s in self.ids and s not in (_BEGIN, _PAD, _END))
        if not any(map(str.isalnum, known)):
            return []
        return textwrap.wrap(known, _MOST_PHONEMES, break_on_hyphens=False)

    def phoneme_inputs(self, phonemes: str) -> dict[str, NDArray[Any]]:
        ids = [number for symbol in _BEGIN + phonemes for number in (*self.ids[symbol], *self.ids[_PAD])]
        ids += self.ids[_END]
        return {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64)}

    def manner_inputs(self, speed: float, variation: float, speaker: str | None) -> dict[str, NDArray[Any]]:
        scales = [self.noise_scale * variation, self.length_scale / speed, self.noise_w * variation]
        inputs: dict[str, NDArray[Any]] = {"scales": np.array(scales, np.float32)}
        if speaker is not None and speaker not in self.speakers:
            remedy = (
                suggest(speaker, self.speakers) if self.speakers else "It has only one: leave this unset."
            )
            raise ConfigError(f"The voice has no speaker '{speaker}'. {remedy:.300}")
        if self.speakers:
            inputs["sid"] = np.array([0 if speaker is None else self.speakers[speaker]], np.int64)
        return inputs
