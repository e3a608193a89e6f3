"""The examples on seeing and speaking. The real models are slow or need espeak-ng; tiny ones stand in."""

import pytest
from pages import ROOT, blocks
from PIL import Image

import infermux
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint
from infermux_conformance.voice import write_voice


@pytest.mark.parametrize(
    ("page", "loader", "write_model"),
    [("vision", "load", write_vision_checkpoint), ("speech", "load_speaker", write_voice)],
)
def test_example(page, loader, write_model, tmp_path, monkeypatch, capsys):
    load = getattr(infermux, loader)
    monkeypatch.setattr(infermux, loader, lambda *_: load(write_model(tmp_path / "model")))
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["photo.jpg", "other.png"]):
        Image.fromarray(noise_picture(seed)).save(name)
    exec("\n".join(code for _, kind, code in blocks(ROOT / f"docs/{page}.md") if kind == "py"), {})
    assert capsys.readouterr().out
