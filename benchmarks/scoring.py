"""Whether lm-evaluation-harness gets the same scores through the server as from its own `hf` back end.

It needs: pip install "lm-eval[api,hf]".
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from harness import MODEL
from serving import serving

TOLERANCE = 1e-3
#: The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "the city of Marseille", "Zürich"],
    "What do bees make?": ["honey", "milk", "silk and wool", "🍞"],
    "What is seven times eight?": ["56", "54", "one hundred and twelve", "5,600"],
    "Which gas do plants take in?": ["carbon dioxide", "helium", "neon", "H₂"],
    "How is Tokyo written in Japanese?": ["東京", "京都", "Осака", "Tokio\n"],
    "What happens to water at 100 °C?": ["It boils.", "It freezes.", "Nothing at all.", "It burns."],
}


def scores(task: dict[str, Any], back_end: str, **arguments: object) -> tuple[Any, dict[str, float]]:
    """Each choice's log-likelihood and whether it is the greedy one, and the task's metrics."""
    run = lm_eval.simple_evaluate(back_end, arguments, [dict(task)], batch_size=8, device="cpu")
    choices = [choice for sample in run["samples"]["local"] for choice in sample["filtered_resps"]]
    return np.array(choices), {name: run["results"]["local"][f"{name},none"] for name in ("acc", "acc_norm")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", default="onnxruntime")
    arguments = parser.parse_args()
    model = arguments.model
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS.items())
        (file := Path(folder, "task.jsonl")).write_text("\n".join(rows))
        task = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        }
        with serving(model=model, backend=arguments.backend, weights="float32") as port:
            url = f"http://127.0.0.1:{port}/v1/completions"
            ours, our_metrics = scores(task, "local-completions", model=model, base_url=url)
        theirs, their_metrics = scores(task, "hf", pretrained=model, dtype="float32")
    gap = np.abs(ours - theirs).max()
    print(f"The server: {our_metrics}\nhf: {their_metrics}")
    print(f"The largest difference over {len(ours)} choices: {gap:.1e}")
    sys.exit(bool(gap > TOLERANCE or our_metrics != their_metrics))


if __name__ == "__main__":
    main()
