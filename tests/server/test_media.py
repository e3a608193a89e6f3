"""The audio and image routes give what the library's pipelines give."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionStreamEvent, TranscriptionVerbose
from PIL import Image
from servers import valid

import infermux

SETTINGS = {"backend": "onnxruntime", "threads": 1}


@pytest.fixture(scope="module")
def recording():
    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(0).uniform(-0.5, 0.5, 32_000), 16_000, format="WAV")
    return file.getvalue()


def transcribe(server, content, **parameters):
    return server.client.audio.transcriptions.create(model="./whisper", file=("a.wav", content), **parameters)


def speak(server, **parameters):
    defaults = {"model": "./voice", "voice": "default", "input": "Hello there. How are you?"}
    return server.client.audio.speech.create(**defaults | parameters).content


def paint(server, **parameters):
    return server.client.images.generate(**{"model": "./painter", "prompt": "a ferry"} | parameters)


def test_transcriptions(server, models, recording):
    with infermux.load_transcriber(models / "whisper", **SETTINGS) as transcriber:
        expected = transcriber.transcribe(recording, language="de", word_timestamps=True)
    assert expected.words
    assert transcribe(server, recording, language="de", temperature=0).text == expected.text
    for kind, text in {
        "text": f"{expected.text}\n",
        "srt": expected.to_srt(),
        "vtt": expected.to_vtt(),
    }.items():
        assert transcribe(server, recording, language="de", response_format=kind) == text
    verbose = transcribe(
        server, recording, language="de", response_format="verbose_json", timestamp_granularities=["word"]
    )
    valid(TranscriptionVerbose, verbose.to_dict())
    assert (verbose.language, verbose.duration) == ("de", 2)
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [
        (s.start, s.end, s.text) for s in expected.segments
    ]
    assert [(w.start, w.word) for w in verbose.words] == [(w.start, w.text.strip()) for w in expected.words]


def test_a_transcription_takes_a_prompt_and_a_temperature_and_streams(server, models, recording):
    with infermux.load_transcriber(models / "whisper", **SETTINGS) as transcriber:
        plain, prompted = (transcriber.transcribe(recording, "de", prompt=p).text for p in (None, "Names"))
    assert transcribe(server, recording, language="de", prompt="Names").text == prompted != plain
    assert {transcribe(server, recording, language="de", temperature=1).text for _ in range(3)} != {plain}
    events = transcribe(server, recording, language="de", stream=True)
    *deltas, done = (valid(TranscriptionStreamEvent, event.to_dict()) for event in events)
    assert "".join(event.delta for event in deltas).strip() == done.text == plain


def test_silence_has_a_valid_transcript(server):
    soundfile.write(file := io.BytesIO(), np.zeros(16_000), 16_000, format="WAV")
    verbose = transcribe(server, file.getvalue(), response_format="verbose_json")
    assert valid(TranscriptionVerbose, verbose.to_dict()).segments == []
    assert [event.text for event in transcribe(server, file.getvalue(), stream=True)] == [""]


@pytest.mark.parametrize(
    "parameter",
    [
        {"temperature": 1.5},
        {"stream": True, "response_format": "srt"},
        {"include": ["logprobs"]},
        {"language": "tlh"},
        {"timestamp_granularities": ["word"]},
    ],
    ids=str,
)
def test_a_transcription_parameter_is_refused_by_name(server, recording, parameter):
    with pytest.raises(openai.BadRequestError, match=next(iter(parameter))):
        transcribe(server, recording, **parameter)


def test_only_an_uploaded_recording_is_read(server, recording, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(recording)
    bodies = [
        {"files": {"file": (None, str(path))}},
        {"files": {"file": (str(path), b"")}},
        {"files": {"file": ("a.wav", str(path).encode())}},
        {"json": {"file": str(path)}},
        {"content": b"broken", "headers": {"Content-Type": "multipart/form-data; boundary=a"}},
        {"content": b"", "headers": {"Content-Type": "multipart/form-data"}},
    ]
    for body in bodies:
        reply = server.http.post("/v1/audio/transcriptions", **body)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_speech(server, models):
    with infermux.load_speaker(models / "voice", **SETTINGS) as speaker:
        expected = speaker.speak("Hello there. How are you?", speed=2)
    for kind, container in {"wav": "WAV", "flac": "FLAC", "opus": "OGG"}.items():
        info = soundfile.info(io.BytesIO(speak(server, response_format=kind, speed=2)))
        assert (info.format, info.duration) == (container, pytest.approx(expected.duration, abs=0.01))
    # A streamed MP3 cannot state its encoder's delay and padding, which are under four frames of 576 samples.
    samples, rate = soundfile.read(io.BytesIO(speak(server, speed=2)))
    assert 0 <= len(samples) - expected.duration * rate < 4 * 576
    raw = speak(server, response_format="pcm", speed=2, voice="alloy")
    assert len(raw) / 2 / 24_000 == pytest.approx(expected.duration, abs=0.001)


@pytest.mark.parametrize("kind", ["pcm", "mp3", "opus"])
def test_speech_streams_by_sentence(server, kind):
    request = {
        "input": "This is one of several rather long sentences. " * 4,
        "speed": 0.25,
        "response_format": kind,
    }
    lines = server.http.post("/v1/audio/speech", json=request | {"stream_format": "sse"}).text.split("\n\n")
    *pieces, last = (json.loads(line.removeprefix("data: ")) for line in lines[:-1])
    assert len(pieces) >= 4 and last["type"] == "speech.audio.done"
    assert all(base64.b64decode(piece["audio"]) for piece in pieces)


def test_images(server, models):
    reply = paint(server, n=2, size="32x16", extra_body={"seed": 5, "steps": 2})
    with infermux.load_painter(models / "painter", **SETTINGS) as painter:
        for seed, image in zip((5, 6), reply.data, strict=True):
            expected = painter.paint("a ferry", size=(32, 16), seed=seed, steps=2).image
            assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(image.b64_json))), expected)


@pytest.mark.parametrize(
    ("call", "parameter"),
    [
        (speak, {"voice": "nobody"}),
        (speak, {"instructions": "Whisper"}),
        (speak, {"response_format": "aac"}),
        (speak, {"input": "a" * 4097}),
        (paint, {"response_format": "url"}),
        (paint, {"style": "vivid"}),
        (paint, {"size": "4096x4096"}),
        (paint, {"size": "0x0"}),
    ],
)
def test_other_parameters_are_refused_by_name(server, call, parameter):
    with pytest.raises(openai.BadRequestError, match=next(iter(parameter))):
        call(server, **parameter)
