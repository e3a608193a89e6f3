import json

import pytest
import soundfile


@pytest.fixture
def speech(sound, tmp_path):
    soundfile.write(tmp_path / "speech.flac", sound(2), 16_000)
    return tmp_path / "speech.flac"


def test_formats(cli, whisper, transcriber, speech, tmp_path):
    expected, model = transcriber.transcribe(speech, word_timestamps=True), ("-m", whisper, "--threads", "1")
    done = cli("transcribe", "-", *model, "--stats", stdin=speech.read_bytes())
    assert done.stdout == expected.text + "\n" and "real-time factor" in done.stderr
    printed = json.loads(cli("transcribe", speech, *model, "--json", "--word-timestamps").stdout)
    assert printed["words"] == expected.to_dict()["words"] and printed["metrics"]["real_time_factor"] > 0
    assert cli("transcribe", speech, *model, "--format", "vtt").stdout == expected.to_vtt()
    assert cli("transcribe", speech, *model, "-o", "out.srt").stdout == ""
    assert (tmp_path / "out.srt").read_text(encoding="utf-8") == expected.to_srt()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-"], "is empty"), (["speech.flac", "-o", "speech.flac"], "would destroy the recording")],
)
def test_mistakes_are_found_before_the_model_is_looked_for(cli, speech, arguments, message):
    assert message in cli("transcribe", *arguments, "-m", "./nowhere", fails=True).stderr
