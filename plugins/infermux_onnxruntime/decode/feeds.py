"""The inputs of a graph, other than its cache: those of other exporters' graphs, and those of ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from infermux.plugin import Adapter, Step

Array = NDArray[Any]
Steps = Sequence[Step[Any]]
ADAPTER_PREFIX = "adapter."
#: As `last_positions` and `longest_length`, for the layers whose old keys and values are dropped.
RING_INPUTS = ("last_ring_positions", "longest_ring_length")


@attrs.frozen(kw_only=True)
class Input:
    dtype: str
    #: 0 stands for a size that the graph leaves open.
    shape: tuple[int, ...]


def step_feeds(inputs: Mapping[str, Input], steps: Steps) -> dict[str, Array]:
    """A row for each of `steps`, which have equally many tokens."""
    feeds = {name: np.asarray(STEP_INPUTS[name](steps), found.dtype) for name, found in inputs.items()}
    if "position_ids" in feeds and len(shape := inputs["position_ids"].shape) == 3:
        # A model that sees has positions in time, rows and columns. For text they are the same.
        feeds["position_ids"] = np.tile(feeds["position_ids"], (shape[0], 1, 1))
    return feeds


def adapter_inputs(matrix: str) -> tuple[str, str]:
    return f"{ADAPTER_PREFIX}{matrix}.down", f"{ADAPTER_PREFIX}{matrix}.up"


def adapter_feeds(inputs: Mapping[str, Input], adapter: Adapter | None) -> dict[str, Array]:
    """Without an adapter, zeros of rank 1."""
    if adapter is None:
        return {name: np.zeros([n or 1 for n in found.shape], found.dtype) for name, found in inputs.items()}
    return {
        name: np.ascontiguousarray(values.T, inputs[name].dtype)
        for matrix, pair in adapter.matrices.items()
        for name, values in zip(adapter_inputs(matrix), pair, strict=True)
    }


def _lengths(steps: Steps) -> list[int]:
    """After the steps."""
    return [step.cache.length + len(step.tokens) for step in steps]


def _ring_lengths(steps: Steps) -> list[int]:
    return [step.cache.length - step.cache.dropped + len(step.tokens) for step in steps]


def _attention_mask(steps: Steps) -> ArrayLike:
    lengths = _lengths(steps)
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def _logit_rows(steps: Steps) -> ArrayLike:
    count = len(steps[0].tokens)
    return range(count - max(1, steps[0].logit_rows), count)


def _replaced(steps: Steps) -> ArrayLike:
    if (given := steps[0].embeddings) is None:
        return [[[False]]]
    return np.isin(np.arange(len(steps[0].tokens)), given.positions)[None, :, None]


def _embeddings(steps: Steps) -> ArrayLike:
    if (given := steps[0].embeddings) is None:
        return [[[0]]]
    rows = np.zeros((1, len(steps[0].tokens), given.rows.shape[1]), np.float32)
    rows[0, list(given.positions)] = given.rows
    return rows


STEP_INPUTS: dict[str, Callable[[Steps], ArrayLike]] = {
    "input_ids": lambda steps: [step.tokens for step in steps],
    "attention_mask": _attention_mask,
    "position_ids": lambda steps: [step.cache.length + np.arange(len(step.tokens)) for step in steps],
    "use_cache_branch": lambda steps: [steps[0].cache.length > 0],
    # Ours. In place of the mask, these keep their shapes, so they stay bound from step to step.
    "last_positions": lambda steps: [length - 1 for length in _lengths(steps)],
    "longest_length": lambda steps: max(_lengths(steps)),
    "last_ring_positions": lambda steps: [length - 1 for length in _ring_lengths(steps)],
    "longest_ring_length": lambda steps: max(_ring_lengths(steps)),
    "logit_rows": _logit_rows,
    "long_context": lambda steps: [[step.cache.spec.long_context] for step in steps],
    "replaced": _replaced,
    "embeddings": _embeddings,
}
#: Between two steps of one token, these change besides the token. Each is its position plus this.
POSITION_INPUTS = {"position_ids": 0, "last_positions": 0, "longest_length": 1}
#: Likewise, for its position among the tokens that a ring still holds.
RING_POSITION_INPUTS = {"last_ring_positions": 0, "longest_ring_length": 1}
#: So may these, in other ways.
OTHER_CHANGING_INPUTS = {"attention_mask", "use_cache_branch", "replaced"}
