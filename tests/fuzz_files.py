"""Fuzzes one of this project's readers of files with atheris: `python tests/fuzz_files.py NAME SECONDS`.

Each may refuse its input with a typed error, and nothing else may go wrong.
"""

import contextlib
import functools
import io
import json
import math
import sys
import tempfile
from pathlib import Path

import atheris
import gguf
import numpy as np
import safetensors.numpy
import soundfile
from PIL import Image

with atheris.instrument_imports(include=["infermux"]):
    from infermux import InfermuxError, load
    from infermux.cli.batch.jobs import read_jobs
    from infermux.cli.batch.results import open_results
    from infermux.engine.history.saved.format import _checksum
    from infermux.loading.config import read_config
    from infermux.media.audio import open_audio
    from infermux.media.images import read_picture
    from infermux.models.checkpoint import Checkpoint
    from infermux.models.gguf.blocks import is_readable, read_floats
    from infermux.models.gguf.header import read_header
    from infermux.models.gguf.side_files import write_side_files
    from infermux.models.store_entry import MANIFEST, read_entry, seal
    from infermux.pipelines.speech.markdown import spoken_words
    from infermux.pipelines.speech.sentences import sentences
    from infermux_conformance.checkpoint import write_checkpoint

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


def batch(data):
    (SCRATCH / "in.jsonl").write_bytes(data)
    (SCRATCH / "out.jsonl").write_bytes(data)
    with contextlib.suppress(InfermuxError), open_results(SCRATCH / "out.jsonl", ["batch_req_1"]) as results:
        assert len(results) <= 1
    jobs = read_jobs(SCRATCH / "in.jsonl", {}, None, "")
    assert len({job.id for job in jobs}) == len(jobs) and all(
        job.fault or job.body is not None for job in jobs
    )


def batch_seeds():
    lines = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "b"}}\r\n{"messages": []}\n"c"'
    yield from (lines.encode(), lines.encode("utf-16"), b'{"id": "batch_req_1", "error": null}\n{"id')


def config(data):
    (path := SCRATCH / "infermux.toml").write_bytes(data)
    read = read_config(path, {})
    for own in (read, read.for_pipeline("transcriber"), read.for_model("a")):
        assert own.targets or own.settings


def config_seeds():
    yield b'model = "./m"\nthreads = 2\ncache_dir = "~/c"\n[session]\ntop_p = 0.5\nlogit_bias.1 = 2'
    yield b'[[targets]]\nbackend = "mlc"\n[backends.mlc]\nmodel_lib = "a"\n[transcriber]\ndevice = "cpu"'
    yield b'[models.a]\nmodel = "a/b"\naliases = ["c"]\nsupported_lora_ranks = [8]\nsession.seed = 1'


def gguf_file(data):
    (path := SCRATCH / "model.gguf").write_bytes(data)
    for tensor in read_header(path).tensors.values():
        if is_readable(tensor.type):
            assert read_floats(tensor).size == math.prod(tensor.shape)
    write_side_files(path, SCRATCH)


def gguf_file_seeds():
    writer = gguf.GGUFWriter(path := SCRATCH / "model.gguf", "llama")
    for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
        writer.add_uint32(f"llama.{key}", 2)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "a", "aa"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_token_types([2, 1, 1])
    writer.add_eos_token_id(0)
    writer.add_tensor("token_embd.weight", np.ones((3, 2), np.float16))
    writer.add_tensor(
        "blk.0.ffn_up.weight", np.ones((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield path.read_bytes()


@functools.cache
def _engine():
    return load(write_checkpoint(SCRATCH / "tiny"), backend="reference", threads=1)


def saved_session(data):
    """With a checksum that fits, or nothing behind that would be reached."""
    with contextlib.suppress(ValueError, RecursionError):
        body = json.loads(data)
        document = {"format": "infermux-session", "version": 1, "sha256": _checksum(body), "session": body}
        data = json.dumps(document).encode()
    (path := SCRATCH / "chat.json").write_bytes(data)
    with _engine().restore_session(path) as session:
        session.save(path)


def saved_session_seeds():
    chat, raw = _engine().create_session(), _engine().create_session()
    chat.add_message("user", "Hello")
    raw.add_query_chunk("Hello")
    for session in (chat, raw):
        session.predict(max_new_tokens=2)
        session.save(path := SCRATCH / "chat.json")
        yield json.dumps(json.loads(path.read_bytes())["session"]).encode()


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
