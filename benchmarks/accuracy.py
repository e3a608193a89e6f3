"""Each backend and weight type against float32, on the first 384 tokens of a page of prose."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from contenders import load, open_llama_cpp, prompt_ids
from exports import gguf_export
from harness import BACKENDS, MODEL, print_table, processor

from infermux.cli.measuring.accuracy import mean_divergence

_TOKENS = 384


def logprobs(ids: list[int], model: str, **settings: Any) -> np.ndarray:
    with load(model, **settings) as engine:
        return engine.create_session().next_logprobs(ids)


def llama_cpp_logprobs(ids: list[int], file: Path, threads: int) -> np.ndarray:
    model = open_llama_cpp(file, threads, n_ctx=len(ids), logits_all=True)
    model.eval(ids)
    return model.logits_to_logprobs(model.scores[: len(ids)])


def closeness(exact: np.ndarray, actual: np.ndarray) -> list[str]:
    agreement = (actual.argmax(axis=-1) == exact.argmax(axis=-1)).mean()
    return [f"{mean_divergence(exact, actual):.4f}", f"{agreement:.0%}"]


def convert(model: str, backend: str, weights: str, cache: str) -> Path:
    flags = ["-m", model, "-b", backend, "--device", "cpu", "--weights", weights, "--cache-dir", cache]
    command = [sys.executable, "-m", "infermux", "convert", *flags]
    return Path(subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backends", nargs="*", default=BACKENDS)
    parser.add_argument("--weights", nargs="+", default=["float16", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--without-llama-cpp", action="store_true")
    arguments = parser.parse_args()
    model, threads, ids = arguments.model, arguments.threads, prompt_ids(arguments.model, _TOKENS)
    exact, rows = logprobs(ids, model, backend="reference", threads=threads), []
    for backend in arguments.backends:
        for weights in arguments.weights:
            with tempfile.TemporaryDirectory() as cache:
                started = time.perf_counter()
                folder = convert(model, backend, weights, cache)
                seconds = time.perf_counter() - started
                size = sum(path.stat().st_size for path in folder.iterdir())
                close = closeness(exact, logprobs(ids, str(folder), backend=backend, threads=threads))
            rows.append([f"`{backend}`", weights, *close, f"{size / 1e6:.0f}", f"{seconds:.1f}"])
    if not arguments.without_llama_cpp:
        file = gguf_export(model)
        close = closeness(exact, llama_cpp_logprobs(ids, file, threads))
        rows.append(["llama.cpp", "Q8_0", *close, f"{file.stat().st_size / 1e6:.0f}", ""])
    print(f"{model}, {processor()}\n")
    print_table(["Backend", "Weights", "KL", "Same best token", "MB", "Conversion, s"], rows)


if __name__ == "__main__":
    main()
