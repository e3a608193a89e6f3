"""A tiny seeded checkpoint of any family, with just the tensors that its graph calls for."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from infermux.loading.registry import Registry
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.seeded_tensors import seeded_tensors


def write_family_checkpoint(
    folder: Path, model_type: str, *, registry=None, seed: int = 0, **changes
) -> Path:
    """`changes` override the suite's `config.json`, as a family's `examples` do."""
    config = json.loads((write_checkpoint(folder) / "config.json").read_text(encoding="utf-8"))
    del config["architectures"]
    config |= {"model_type": model_type, **changes}
    tensors = seeded_tensors(config, (registry or Registry.installed()).catalog, np.random.default_rng(seed))
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
