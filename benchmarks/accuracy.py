"""Each backend and weight type against float32, on 384 tokens each of prose, code and a chat."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from command_line import convert
from contenders import PROSE, load, open_llama_cpp, prompt_ids
from exports import gguf_export
from harness import BACKENDS, MODEL, print_table, processor

from infermux.cli.measuring.accuracy import mean_divergence

_TOKENS, _TEXTS = 384, ("prose", "code", "chat")


def logprobs(ids: list[int], model: str, **settings: Any) -> np.ndarray:
    return on_each([ids], model, **settings)[0]


def on_each(texts: list[list[int]], model: str, **settings: Any) -> list[np.ndarray]:
    with load(model, **settings) as engine:
        return [engine.create_session().next_logprobs(ids) for ids in texts]


def llama_cpp_logprobs(ids: list[int], file: Path, threads: int) -> np.ndarray:
    model = open_llama_cpp(file, threads, n_ctx=len(ids), logits_all=True)
    model.eval(ids)
    return model.logits_to_logprobs(model.scores[: len(ids)])


def closeness(exact: list[np.ndarray], actual: list[np.ndarray]) -> list[str]:
    return [f"{mean_divergence(*pair):.4f}" for pair in zip(exact, actual, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backends", nargs="*", default=BACKENDS)
    parser.add_argument("--weights", nargs="+", default=["float16", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gguf", nargs="*", default=["Q8_0", "Q4_K_M"], help="Types to run on llama.cpp.")
    parser.add_argument("--texts", type=Path, default=PROSE.parent, help="Or benchmarks/held_out.")
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    texts = [prompt_ids(model, _TOKENS, arguments.texts / f"{name}.txt") for name in _TEXTS]
    exact, rows = on_each(texts, model, backend="reference", threads=threads), []
    for backend in arguments.backends:
        for weights in arguments.weights:
            with tempfile.TemporaryDirectory() as cache:
                started = time.perf_counter()
                folder = convert(model, backend=backend, weights=weights, cache_dir=cache)
                seconds = time.perf_counter() - started
                size = sum(path.stat().st_size for path in folder.iterdir())
                close = closeness(exact, on_each(texts, str(folder), backend=backend, threads=threads))
            rows.append([f"`{backend}`", weights, *close, f"{size / 1e6:.0f}", f"{seconds:.1f}"])
    for kind in arguments.gguf:
        file = gguf_export(model, kind)
        close = closeness(exact, [llama_cpp_logprobs(ids, file, threads) for ids in texts])
        rows.append(["llama.cpp", kind, *close, f"{file.stat().st_size / 1e6:.0f}", ""])
    print(f"{model}, {processor()}\n")
    print_table(["Backend", "Weights", *(f"KL, {name}" for name in _TEXTS), "MB", "Conversion, s"], rows)


if __name__ == "__main__":
    main()
