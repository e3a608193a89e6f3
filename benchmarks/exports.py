"""Each peer's own form of a checkpoint, made once and kept in the user's cache folder."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs

#: The vendors' exporters need PyTorch, and their pins conflict, so each has a tox environment.
_ENVIRONMENTS = Path(__file__).parents[1] / ".tox"
#: Only the last token's logits, and one product for gate and up: both are off by default.
_GENAI_TUNING = ("--extra_options", "prune_lm_head=true", "fuse_mlp_gate_up=true")


def checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def genai_export(model: str, *, tuned: bool) -> Path:
    def write(folder: Path) -> None:
        flags = ["-i", checkpoint(model), "-o", folder, "-c", folder / "scratch", "-p", "int8", "-e", "cpu"]
        _run("torch", "python", "-m", "onnxruntime_genai.models.builder", *flags, *_GENAI_TUNING * tuned)

    return cached(model, "genai-int8-tuned" if tuned else "genai-int8", write)


def intel_export(model: str) -> Path:
    def write(folder: Path) -> None:
        flags = ["-m", checkpoint(model), "--task", "text-generation-with-past", "--weight-format", "int8"]
        _run("export-intel", "optimum-cli", "export", "openvino", *flags, folder)

    return cached(model, "intel-int8", write)


def gguf_export(model: str, kind: str = "Q8_0") -> Path:
    """For SmolLM2, whose pre-tokenizer it names. llama.cpp quantises it."""
    name = f"{Path(model).resolve().name}-{kind}.gguf"

    def write(folder: Path) -> None:
        from infermux_llamacpp.writing import quantize, write_gguf

        if kind == "F16":
            write_gguf(checkpoint(model), folder / name, kind, pre_tokenizer="smollm")
        else:
            quantize(gguf_export(model, "F16"), folder / name, kind)

    return cached(model, f"gguf-{kind}", write) / name


def cached(model: str, name: str, write: Callable[[Path], None]) -> Path:
    folder = platformdirs.user_cache_path("infermux-benchmarks") / Path(model).resolve().name / name
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr)
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def _run(environment: str, program: str, *arguments: str | Path) -> None:
    path = _ENVIRONMENTS / environment / "bin" / program
    if not path.exists():
        sys.exit(f"The vendor's exporter {path} is missing. Run: tox -e {environment}")
    subprocess.run([path, *arguments], check=True, stdout=sys.stderr)
