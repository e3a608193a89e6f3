"""Seeded LoRA adapters, in the files that peft writes."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy


def write_adapter(folder: Path, checkpoint: Path, *, seed: int = 0, r: int = 4, **changes: object) -> Path:
    """`changes` override `adapter_config.json`. By default it targets every projection of `checkpoint`."""
    weights = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    shapes = {
        name.removesuffix(".weight"): weights[name].shape
        for name in sorted(weights)
        if weights[name].ndim == 2 and "vision" not in name and re.search(r"\.\d+\..*\.weight$", name)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.name,
        "r": r,
        "lora_alpha": 2 * r,
        "target_modules": sorted({module.rpartition(".")[2] for module in shapes}),
    } | changes
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in shapes.items():
        if module.rpartition(".")[2] in config["target_modules"]:
            name = f"base_model.model.{module}"
            tensors[f"{name}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (r, inputs))
            tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.15 * r**-0.5, (outputs, r))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder
