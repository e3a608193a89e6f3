"""The speaker, on a voice whose humming can be read back."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import infermux
from infermux import ClosedError, ConfigError, InputError, ModelError, UnsupportedFeatureError
from infermux.pipelines.speech import Text2SpeechPerfMetrics
from infermux.pipelines.speech.markdown import spoken_words
from infermux.pipelines.speech.sentences import sentences
from infermux_conformance.voice import SAMPLE_RATE, heard, write_voice

TEXT = "Hello, world. Is it late? No!"


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    return write_voice(tmp_path_factory.mktemp("voice"))


@pytest.fixture(scope="module")
def speaker(voice):
    with infermux.load_speaker(voice, threads=1) as speaker:
        yield speaker


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_each_sentence_is_spoken_with_its_punctuation(voice, backend):
    with infermux.load_speaker(voice, backend=backend, threads=1) as speaker:
        speech = speaker.speak(TEXT)
    assert heard(speech.samples) == "^hello, world.$^is it late?$^no!$"
    assert (speech.sample_rate, speech.samples.dtype, speech.text) == (SAMPLE_RATE, np.float32, TEXT)
    speaker.close()
    with pytest.raises(ClosedError):
        speaker.speak(TEXT)


def test_mlc_names_a_backend_that_speaks(voice):
    with pytest.raises(UnsupportedFeatureError, match="onnxruntime"):
        infermux.load_speaker(voice, backend="mlc", device="cpu")


@pytest.mark.parametrize("unit", ["Word {}. ", "word {}, ", "word {} ", "w{}"])
def test_all_of_3000_characters_is_spoken(speaker, unit):
    text = "".join(map(unit.format, range(1000)))[:3000]
    runs = heard(speaker.speak(text).samples).split("$")
    assert "".join(runs).replace("^", "").replace(" ", "") == text.lower().replace(" ", "")
    assert max(map(len, runs)) <= 401


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith paid $3.50, i.e. too much.", "So did I.", "J. K. Jones did not"],
        ['"Why?" he asked.', '"Because."', "Wait... what?!", "Yes."],
        ["你好。", "“好吗？”", "很好"],
    ],
)
def test_sentences_do_not_depend_on_the_pieces(expected):
    text = " ".join(expected)
    assert list(sentences([text])) == list(sentences(text)) == expected


def test_a_blank_line_or_a_lists_item_ends_a_sentence_and_a_line_break_does_not():
    text = "A title\r\n\r\nOne\r\nline:\n1. Tea\n2. Milk\n- Jam"
    expected = ["A title", "One line:", "1. Tea", "2. Milk", "- Jam"]
    assert list(sentences([text])) == list(sentences(text)) == expected


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("## Two *good* ideas\nRead **this**. Then `that`.", ["Two good ideas", "Read this.", "Then that."]),
        (
            "- One [link](http://a.b/c)\n* [x] Done\n\n---\n> Said &amp; so.",
            ["One link", "Done", "Said & so."],
        ),
        ("Run it:\n```py\nprint(1)\n# more\n```\nSee?", ["Run it:", "See?"]),
        ("| A | B |\n|---|--:|\n| 1 | **2** |", ["A, B", "1, 2"]),
        (
            "**It is late. Go now.** So 2 * 3 is snake_case.",
            ["It is late.", "Go now.", "So 2 * 3 is snake_case."],
        ),
    ],
)
def test_markdown_is_spoken_as_its_words(markdown, expected):
    for pieces in ([markdown], markdown):
        assert list(sentences(spoken_words(pieces))) == expected


def test_markdown_is_spoken_before_its_line_ends(speaker):
    pieces = iter(["# Hi\n**Hello**, world. Is", " it late? No", "!"])
    stream = speaker.stream(pieces, markdown=True)
    assert [next(stream).text, next(stream).text, next(pieces)] == ["Hi", "Hello, world.", "!"]


def test_a_stream_takes_only_the_text_that_it_needs(speaker):
    words = iter(["Hello,", " world", ".", " Is", " it late? No", "!"])
    stream = speaker.stream(words)
    assert next(stream).text == "Hello, world."
    assert next(words) == " it late? No"
    streamed = np.concatenate([sentence.samples for sentence in speaker.stream(TEXT)])
    np.testing.assert_array_equal(streamed, speaker.speak(TEXT).samples)


def test_threads_share_a_speaker(speaker):
    with ThreadPoolExecutor(4) as pool:
        said = [heard(speech.samples) for speech in pool.map(speaker.speak, map(str, range(20)))]
    assert said == [f"^{number}$" for number in range(20)]


def test_speed(speaker):
    lengths = [speaker.speak(TEXT, speed).duration for speed in (0.5, 1, 2)]
    assert lengths == pytest.approx([2 * lengths[1], lengths[1], lengths[1] / 2])


def test_a_phonemizer_replaces_espeak(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    voice = write_voice(tmp_path, phoneme_type="espeak", phoneme_map={"x": ["k", "s"]})
    with infermux.load_speaker(voice, threads=1) as speaker:
        with pytest.raises(UnsupportedFeatureError, match="apt install espeak-ng"):
            speaker.speak(TEXT)
        speaker.phonemizer = lambda words, language: f"{language}ˈ{words.lower()}$"
        said = heard(speaker.speak('Ax; "b?" a 1,000 - c…').samples)
    assert said == "^enˈaks; enˈb? enˈa 1,000, enˈc.$"


def test_speakers(tmp_path):
    voice = write_voice(tmp_path, num_speakers=2, speaker_id_map={"ann": 0, "bob": 1})
    with infermux.load_speaker(voice, threads=1) as speaker:
        assert speaker.speakers == ("ann", "bob")
        assert "a" in heard(speaker.speak("a").samples)
        assert "b" in heard(speaker.speak("a", speaker="bob").samples)
        with pytest.raises(ConfigError, match="Did you mean 'bob'"):
            speaker.stream("a", speaker="bobb")


def test_metrics_are_measured_and_pool(speaker):
    def slowly():
        yield "Hello, world. Is"
        time.sleep(0.3)
        yield " it late? No!"

    started = time.perf_counter()
    speech = speaker.speak(TEXT)
    elapsed, metrics = (time.perf_counter() - started) * 1000, speech.metrics
    assert 0 < metrics.inference_duration.mean < metrics.generate_duration.mean < elapsed
    assert 0 < metrics.ttft.mean < metrics.generate_duration.mean
    assert min(metrics.load_time, metrics.tokenization_duration.mean) > 0
    assert (metrics.num_generated_samples, metrics.raw.batch_sizes) == (len(speech.samples), [13, 11, 3])
    assert metrics.real_time_factor == pytest.approx(metrics.generate_duration.mean / 1000 / speech.duration)
    assert json.loads(json.dumps(metrics.to_dict()))["real_time_factor"] == metrics.real_time_factor

    started = time.perf_counter()
    pooled = sum((sentence.metrics for sentence in speaker.stream(slowly())), Text2SpeechPerfMetrics())
    assert sum(pooled.raw.generate_durations) < (time.perf_counter() - started - 0.3) * 1000
    assert pooled.num_generated_samples == len(speech.samples)
    assert sum(pooled.raw.audio_durations) == pytest.approx(1000 * speech.duration)
    assert Text2SpeechPerfMetrics().to_dict()["real_time_factor"] is None


@pytest.mark.parametrize("name", ["a.wav", "a.FLAC", "a.mp3", "a.ogg", "a.opus", "a"])
def test_save(speaker, tmp_path, name):
    speech = speaker.speak(TEXT)
    speech.save(tmp_path / name)
    samples, rate = soundfile.read(tmp_path / name)
    assert len(samples) / rate == pytest.approx(speech.duration, abs=0.1)
    if name in ("a.wav", "a.FLAC", "a"):
        np.testing.assert_allclose(samples, speech.samples, atol=1e-4)


def test_encode(speaker):
    speech = speaker.speak(TEXT)
    np.testing.assert_allclose(np.frombuffer(speech.encode("pcm"), "<i2") / 32768, speech.samples, atol=1e-4)
    info = soundfile.info(io.BytesIO(speech.encode(sample_rate=24_000)))
    assert (info.samplerate, info.duration) == (24_000, pytest.approx(speech.duration, abs=0.001))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda speaker: speaker.speak(" \n"), InputError, "empty"),
        (lambda speaker: list(speaker.stream("?! 你好")), InputError, "nothing that .* can pronounce"),
        (lambda speaker: speaker.speak("a" * 50_001), InputError, "50,000 characters"),
        (lambda speaker: speaker.speak(b"a"), InputError, "takes text"),
        (lambda speaker: speaker.stream("a", 0), ConfigError, "at least 0.25 and at most 4"),
        (lambda speaker: speaker.speak("a", pitch=2), ConfigError, "pitch"),
        (lambda speaker: speaker.speak("a", speaker="bob"), ConfigError, "only one"),
        (lambda speaker: speaker.speak("a").save("a.aac"), ConfigError, "aac"),
        (lambda speaker: speaker.speak("a").save("no/such/a.wav"), InputError, "Cannot write"),
    ],
)
def test_bad_input(speaker, call, error, message):
    with pytest.raises(error, match=message):
        call(speaker)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"phoneme_type": "pinyin"}, "pinyin"), ({"audio": {}}, "sample_rate"), ({"num_speakers": 2}, "sid")],
)
def test_a_voice_whose_json_does_not_fit(tmp_path, changes, message):
    voice, path = write_voice(tmp_path), tmp_path / "voice.onnx.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(ModelError, match=message):
        infermux.load_speaker(voice)


def test_the_command(cli, voice, tmp_path):
    done = cli("speak", "-", "-m", voice, "-o", "a.wav", "--stats", stdin=f"\ufeff{TEXT}\r\n".encode())
    assert heard(soundfile.read(tmp_path / "a.wav")[0]) == "^hello, world.$^is it late?$^no!$"
    assert "real-time factor" in done.stderr
    assert "no/a.wav" in cli("speak", "a", "-m", voice, "-o", "no/a.wav", fails=True).stderr
