"""A tiny seeded checkpoint of any family, with just the tensors that its graph calls for."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from infermux.contract.model import graph
from infermux.loading.registry import Registry
from infermux.models.describing import describe_model
from infermux.models.graph.weights import stored_names
from infermux_conformance.checkpoint import write_checkpoint


def write_family_checkpoint(
    folder: Path, model_type: str, *, registry=None, seed: int = 0, **changes
) -> Path:
    """`changes` override the suite's `config.json`, as a family's `examples` do."""
    config = json.loads((write_checkpoint(folder) / "config.json").read_text(encoding="utf-8"))
    del config["architectures"]
    config |= {"model_type": model_type, **changes}
    model = describe_model(model_type, config, (registry or Registry.installed()).catalog)
    rng, tensors = np.random.default_rng(seed), {}
    for value in model.logits.history():
        for tensor, values in _seeded(value.operation, rng):
            tensors.setdefault(stored_names(tensor.name, model.stored_as)[0], values.astype(np.float32))
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _seeded(operation, rng):
    """Values that keep activations near 1, and that differ enough for a dropped tensor to show."""
    offset = getattr(getattr(operation, "norm", operation), "offset", 0)
    for tensor in operation.tensors():
        if getattr(operation, "tied_to", None) and not tensor.name.endswith(".bias"):
            continue
        if isinstance(operation, graph.Embed):
            yield tensor, rng.normal(0, 0.3, tensor.shape)
        elif len(tensor.shape) > 1:
            yield tensor, rng.normal(0, 1.3 * tensor.shape[-1] ** -0.5, tensor.shape)
        elif tensor.name.endswith("bias"):
            yield tensor, rng.normal(0, 0.2, tensor.shape)
        else:
            yield tensor, rng.uniform(0.7, 1.4, tensor.shape) - offset
