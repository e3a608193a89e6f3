"""Each backend and weight type against float32, on the first 384 tokens of a page of prose."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from contenders import MODEL, PROSE
from harness import print_table, processor

import infermux


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino", "mlc"])
    parser.add_argument("--weights", nargs="+", default=["float16", "int8", "int4"])
    arguments = parser.parse_args()
    with infermux.load(MODEL, backend="reference") as engine:
        ids = engine.tokenizer.encode(PROSE.read_text(encoding="utf-8"))[:384]
        exact = engine.create_session().next_logprobs(ids)
    rows = []
    for backend in arguments.backends:
        for weights in arguments.weights:
            with tempfile.TemporaryDirectory() as cache:
                flags = [
                    "-m",
                    MODEL,
                    "-b",
                    backend,
                    "--device",
                    "cpu",
                    "--weights",
                    weights,
                    "--cache-dir",
                    cache,
                ]
                started = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, "-m", "infermux", "convert", *flags],
                    capture_output=True,
                    text=True,
                    check=True,
                )
                seconds = time.perf_counter() - started
                folder = Path(done.stdout.strip())
                size = sum(path.stat().st_size for path in folder.iterdir())
                with infermux.load(folder, backend=backend, device="cpu") as engine:
                    actual = engine.create_session().next_logprobs(ids)
            divergence = max(0, (np.exp(exact) * (exact - actual)).sum(axis=-1).mean())
            agreement = (actual.argmax(axis=-1) == exact.argmax(axis=-1)).mean()
            rows.append(
                [
                    f"`{backend}`",
                    weights,
                    f"{divergence:.4f}",
                    f"{agreement:.0%}",
                    f"{size / 1e6:.0f}",
                    f"{seconds:.1f}",
                ]
            )
    print(f"{MODEL}, {processor()}\n")
    print_table(["Backend", "Weights", "KL", "Same best token", "MB", "Conversion, s"], rows)


if __name__ == "__main__":
    main()
