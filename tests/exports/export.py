"""Exports the test models with one vendor's own tools, and records that vendor's own greedy tokens.

The vendors' pins conflict, so tox runs this once in an environment for each.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
CASES = json.loads((Path(__file__).parents[1] / "data/smollm2-135m-instruct.json").read_bytes())["cases"]
PROMPTS = {SMOL: [case["prompt_ids"] for case in CASES[:3]], GPT2: [[464, 26450, 284, 262, 7022], [15496]]}
NEW_TOKENS = 24
RECORD = "vendor-tokens.json"


def download(model):
    return huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def genai(model, folder, weights):
    import onnxruntime_genai

    builder = [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-c",
        folder.with_name("builder-cache"),
    ]
    subprocess.run([*builder, "-i", download(model), "-o", folder, "-p", weights, "-e", "cpu"], check=True)
    loaded = onnxruntime_genai.Model(str(folder))
    for prompt in PROMPTS[model]:
        parameters = onnxruntime_genai.GeneratorParams(loaded)
        parameters.set_search_options(do_sample=False, max_length=len(prompt) + NEW_TOKENS)
        generator, tokens = onnxruntime_genai.Generator(loaded, parameters), []
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
        yield tokens


def optimum(model, folder, weights):
    import optimum.onnxruntime
    import torch

    optimum_cli("onnx", model, folder, "--dtype", weights)
    loaded = optimum.onnxruntime.ORTModelForCausalLM.from_pretrained(folder)
    for prompt in PROMPTS[model]:
        ids = torch.tensor([prompt])
        output = loaded.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        yield output[0, len(prompt) :].tolist()


def intel(model, folder, weights):
    import numpy as np
    import openvino
    import openvino_genai

    optimum_cli("openvino", model, folder, "--weight-format", weights)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **exact)
    for prompt in PROMPTS[model]:
        ids = openvino.Tensor(np.array([prompt], np.int64))
        yield pipeline.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False).tokens[0]


def optimum_cli(target, model, folder, *flags, task="text-generation-with-past"):
    command = ["optimum-cli", "export", target, "-m", download(model), "--task", task]
    subprocess.run([*command, *flags, folder], check=True)


def export_encoder(model, folder, target, task):
    """Laid out as sentence-transformers saves an export: in a subfolder, among the model's small files."""
    shutil.copytree(
        download(model), folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    optimum_cli(target, model, folder / target, "--library", "transformers", task=task)


EXPORTS = {
    "genai-fp32": (genai, SMOL, "fp32"),
    "genai-int8": (genai, SMOL, "int8"),
    "optimum-fp32": (optimum, SMOL, "fp32"),
    "optimum-gpt2": (optimum, GPT2, "fp32"),
    "intel-fp32": (intel, SMOL, "fp32"),
    "intel-int8": (intel, SMOL, "int8"),
    "intel-gpt2": (intel, GPT2, "fp32"),
}
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = {
    "intel-embedder": (EMBEDDER, "openvino", "feature-extraction"),
    "optimum-reranker": (RERANKER, "onnx", "text-classification"),
}

if __name__ == "__main__":
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", CI="true")
    for name, (vendor, model, weights) in EXPORTS.items():
        folder = Path(os.environ["VENDOR_EXPORTS"], name)
        if vendor.__name__ == sys.argv[1] and not (folder / RECORD).exists():
            replies = list(vendor(model, folder, weights))
            (folder / RECORD).write_text(json.dumps(list(zip(PROMPTS[model], replies, strict=True))))
    for name, (model, target, task) in ENCODERS.items():
        folder = Path(os.environ["VENDOR_EXPORTS"], name)
        if name.startswith(sys.argv[1]) and not (folder / target / "config.json").exists():
            export_encoder(model, folder, target, task)
