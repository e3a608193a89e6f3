"""What a trained Whisper makes of pauses, of two languages and of a browser's recording."""

import io
import subprocess

import av
import numpy as np
import pytest

import infermux
from infermux.media.audio import open_audio

RATE = 16_000
ENGLISH = "The ferry leaves the island every morning. Please close the window, because it is getting cold. "
GERMAN = "Guten Morgen, meine Damen und Herren. Heute ist das Wetter sehr schön, und wir gehen in den Garten."


def samples_of(audio):
    with open_audio(audio, RATE) as blocks:
        return np.concatenate(list(blocks))


@pytest.fixture(scope="module")
def say():
    with infermux.load_speaker(backend="onnxruntime") as speaker:
        yield lambda text, **options: samples_of(speaker.speak(text, variation=0, **options).encode())


@pytest.fixture(scope="module")
def transcriber():
    with infermux.load_transcriber("openai/whisper-base", backend="onnxruntime") as transcriber:
        yield transcriber


def test_words_end_before_a_pause(say, transcriber):
    first, second = say("The ferry leaves at nine."), say("Please bring your ticket.")
    result = transcriber.transcribe(
        np.concatenate([first, np.zeros(20 * RATE), second]), word_timestamps=True
    )
    assert result.words[0].text.lower() == "the" and result.words[-1].text == "ticket."
    for word in result.words:
        assert word.end - word.start < 1.5
        assert any(segment.start <= word.start <= word.end <= segment.end for segment in result.segments)


def test_each_language_is_written_down(say, transcriber):
    german = samples_of(subprocess.check_output(["espeak-ng", "-vde", "-s140", "--stdout", GERMAN]))
    english = say(ENGLISH)
    result = transcriber.transcribe(np.concatenate([english, np.zeros(28 * RATE - len(english)), german]))
    languages = [segment.language for segment in result.segments]
    assert (result.language, languages[0], languages[-1]) == ("en", "en", "de")
    assert "close the window" in result.text and "Damen und Herren" in result.text


def test_a_browsers_recording_with_an_inverted_channel(say, transcriber):
    speech, file = say("Please bring your ticket."), io.BytesIO()
    with av.open(file, "w", format="webm", options={"live": "1"}) as output:
        stream = output.add_stream("libopus", rate=RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([speech, -speech]), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    assert transcriber.transcribe(file.getvalue()).text == "Please bring your ticket."


def test_markdown_is_heard_as_its_words(say, transcriber):
    heard = transcriber.transcribe(say("## Please bring **your** [ticket](http://a.b).", markdown=True))
    assert heard.text == "Please bring your ticket."
