"""Random values for just the tensors that a family's graph calls for."""

import numpy as np

from infermux.contract.model import graph
from infermux.models.describing import describe_model
from infermux.models.graph.weights import stored_names


def seeded_tensors(config, catalog, rng):
    """By the names that the family's checkpoints give them."""
    model = describe_model(config["model_type"], config, catalog)
    return seeded_for(model.logits, model.stored_as, rng)


def seeded_for(result, stored_as, rng):
    tensors = {}
    for value in result.history():
        for tensor, values in _seeded(value.operation, rng):
            tensors.setdefault(stored_names(tensor.name, stored_as)[0], values.astype(np.float32))
    return tensors


def _seeded(operation, rng):
    """Values that keep activations near 1, and that differ enough for a dropped tensor to show."""
    offset = getattr(getattr(operation, "norm", operation), "offset", 0)
    for tensor in operation.tensors():
        if getattr(operation, "tied_to", None) and not tensor.name.endswith(".bias"):
            continue
        if isinstance(operation, graph.Embed):
            yield tensor, rng.normal(0, 0.3, tensor.shape)
        elif tensor.name.endswith("bias"):
            yield tensor, rng.normal(0, 0.2, tensor.shape)
        elif len(tensor.shape) > 1:
            yield tensor, rng.normal(0, 1.3 * tensor.shape[-1] ** -0.5, tensor.shape)
        elif tensor is getattr(
            operation, "log_rates", None
        ):  # From heads that forget at once to lasting ones.
            yield tensor, rng.permutation(np.linspace(-6, 1, *tensor.shape))
        else:
            yield tensor, rng.uniform(0.7, 1.4, tensor.shape) - offset
