"""The default voice with espeak-ng, and Whisper as its listener."""

import re

import numpy as np
import pytest

import infermux
from infermux.pipelines.speech.espeak import espeak_phonemes

SENTENCES = [
    "The ferry leaves the island every morning.",
    "Please close the window, because it is getting cold.",
    "Where did you put the keys to the garden gate?",
    "My brother teaches music at a small school.",
    "We walked along the river until the rain began.",
    "Fresh bread tastes best with butter and honey.",
    "Watch out, the stairs are very steep!",
    "The library keeps old maps on the top floor.",
    "She painted the kitchen yellow last summer.",
    "Could you call me when the train arrives?",
]


@pytest.fixture(scope="module")
def speaker():
    with infermux.load_speaker(backend="onnxruntime") as speaker:
        yield speaker


def words(text):
    return re.findall(r"[a-z0-9']+", text.lower())


def edit_distance(expected, actual):
    row = list(range(len(actual) + 1))
    for count, word in enumerate(expected, 1):
        above, row = row, [count]
        for index, other in enumerate(actual):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def test_whisper_understands_ten_sentences(speaker, tmp_path):
    text = " ".join(SENTENCES)
    speaker.speak(text, variation=0).save(tmp_path / "speech.wav")
    with infermux.load_transcriber("openai/whisper-base", backend="onnxruntime") as transcriber:
        transcript = transcriber.transcribe(tmp_path / "speech.wav", language="en").text
    errors = edit_distance(words(text), words(transcript))
    print(f"{errors} errors in {len(words(text))} words: {transcript}")
    assert errors < 0.1 * len(words(text))


def test_backends_agree_without_variation(speaker):
    expected = speaker.speak(SENTENCES[0], variation=0).samples
    with infermux.load_speaker(backend="openvino") as other:
        np.testing.assert_allclose(other.speak(SENTENCES[0], variation=0).samples, expected, atol=0.01)


def test_espeak_takes_text_as_text():
    assert espeak_phonemes("hello", "en-us") == "həlˈoʊ"
    assert espeak_phonemes("[[hello]] \x01 -v", "en") == espeak_phonemes("hello -v", "en")
    assert "(" not in espeak_phonemes("un weekend à Washington", "fr")
    with pytest.raises(infermux.InferenceError, match="'zz'"):
        espeak_phonemes("hello", "zz")
