"""The examples on seeing and speaking. The real models are slow or need espeak-ng; tiny ones stand in."""

from pathlib import Path

import pytest
import soundfile
from pages import ROOT, blocks
from PIL import Image

import infermux
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint
from infermux_conformance.voice import write_voice


@pytest.fixture
def run_page(tmp_path, monkeypatch, capsys):
    """Gives the lines that the page's Python printed, and its variables."""
    monkeypatch.chdir(tmp_path)

    def run(page, **models):
        for loader, model in models.items():
            load = getattr(infermux, loader)
            monkeypatch.setattr(infermux, loader, lambda *_, load=load, model=model: load(model))
        code = "\n".join(code for _, kind, code in blocks(ROOT / f"docs/{page}.md") if kind == "py")
        exec(code, variables := {})
        return capsys.readouterr().out, variables

    return run


def test_vision(run_page, tmp_path):
    for seed, name in enumerate(["photo.jpg", "other.png"]):
        Image.fromarray(noise_picture(seed)).save(name)
    model = write_vision_checkpoint(tmp_path / "model")
    with infermux.load(model) as engine:
        session = engine.create_session()
        session.add_message("user", [Path("photo.jpg"), "What is in this picture?"])
        first = session.predict(max_new_tokens=32).text
        session.add_message("user", ["And how does this one differ?", Path("other.png")])
        second = session.predict(max_new_tokens=32).text
    replies, _, milliseconds = run_page("vision", load=model)[0].rpartition(" ")
    assert first != second and replies == f"{first}\n{second}"
    assert float(milliseconds) > 0


def test_speech(run_page, tmp_path):
    printed, _ = run_page("speech", load_speaker=write_voice(tmp_path / "voice"))
    timing, *sentences = printed.splitlines()
    samples, rate = soundfile.read("ferry.wav", dtype="float32")
    assert float(timing.split()[0]) == pytest.approx(len(samples) / rate)
    assert [line.rsplit(maxsplit=2)[0] for line in sentences] == [
        "Today",
        "The ferry leaves at nine.",
        "Don't be late!",
    ]
