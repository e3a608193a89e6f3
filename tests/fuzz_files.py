"""Fuzzes one of this project's readers of files with atheris: `python tests/fuzz_files.py NAME SECONDS`.

Each may refuse its input with a typed error, and nothing else may go wrong.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import safetensors.numpy
import soundfile
from PIL import Image

with atheris.instrument_imports(include=["infermux"]):
    from infermux import InfermuxError
    from infermux.media.audio import open_audio
    from infermux.media.images import read_picture
    from infermux.models.checkpoint import Checkpoint
    from infermux.models.store_entry import MANIFEST, read_entry, seal
    from infermux.pipelines.speech.markdown import spoken_words
    from infermux.pipelines.speech.sentences import sentences

SCRATCH = Path(tempfile.mkdtemp(prefix="infermux-fuzz-"))


def audio(data):
    with open_audio(data, 16_000) as blocks:
        for block, _ in zip(blocks, range(8), strict=False):
            assert block.ndim == 1 and np.isfinite(block).all()


def audio_seeds():
    for format in ("WAV", "RF64", "FLAC", "MP3", "OGG", "AIFF"):
        soundfile.write(file := io.BytesIO(), np.sin(np.arange(800)).reshape(-1, 2) / 2, 8_000, format=format)
        yield file.getvalue()


def picture(data):
    assert read_picture(data).pixels.shape[2] == 3


def picture_seeds():
    (exif := Image.Exif())[0x0112] = 6
    for format, mode in [("PNG", "RGBA"), ("PNG", "P"), ("PNG", "I;16"), ("JPEG", "CMYK"), ("TIFF", "F")]:
        Image.new(mode, (5, 3)).save(file := io.BytesIO(), format, exif=exif)
        yield file.getvalue()


def markdown(data):
    assert all(sentence.strip() for sentence in sentences(spoken_words([data.decode(errors="replace")])))


def markdown_seeds():
    yield b"# A *b*\n1. [c](d). `e`\n```\nf\n```\n| g | h |\n|-|-|\n> <b>Mr. I.</b> &amp;"


def checkpoint(data):
    (path := SCRATCH / "model.safetensors").write_bytes(data)
    opened = Checkpoint(path)
    for name, shape in opened.shapes.items():
        assert opened.tensor(name, shape).dtype == np.float32


def checkpoint_seeds():
    for shape in ((2, 3), (), (0,)):
        yield safetensors.numpy.save({"a": np.ones(shape, np.float32), "b": np.ones(1, np.float16)})


def manifest(data):
    (SCRATCH / "entry" / MANIFEST).write_bytes(data)
    if entry := read_entry(SCRATCH / "entry"):
        assert entry.size >= 0 and set(entry.changed_files(thorough=False)) <= set(entry.sizes)


def manifest_seeds():
    (SCRATCH / "entry").mkdir()
    (SCRATCH / "entry/weights").write_text("whole")
    seal(SCRATCH / "entry", {"model": "m"})
    yield (SCRATCH / "entry" / MANIFEST).read_bytes()


if __name__ == "__main__":
    name, seconds = sys.argv[1:]
    (corpus := SCRATCH / "corpus").mkdir()
    for index, seed in enumerate(globals()[f"{name}_seeds"]()):
        (corpus / str(index)).write_bytes(seed)

    def attempt(data):
        with contextlib.suppress(InfermuxError):
            globals()[name](data)

    options = [f"-max_total_time={seconds}", "-rss_limit_mb=3000", f"-artifact_prefix={SCRATCH}/"]
    atheris.Setup([sys.argv[0], str(corpus), *options], attempt)
    atheris.Fuzz()
