"""The inputs that our graphs have besides optimum-intel's, and the nodes that read them.

Each counts a call's tokens along its first axis, whether the model has them along its first (paged) or its
second (stateful).
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import Feature, Step
from infermux_openvino.runtime import ops, ov

#: The tokens whose logits are wanted, so that the head skips the rest.
ROWS = "logit_rows"
#: For each token, whether it takes the long frequencies.
LONG_CONTEXT = "long_context"
#: The tokens whose embeddings are replaced, and their new rows.
REPLACED, REPLACEMENTS = "replaced_positions", "replacement_rows"
#: The start of each name in `adapters`.
LORA = "lora."


def parameter(name: str, shape: list[int], dtype: type) -> ov.Node:
    node = ops.parameter(shape, dtype, name=name)
    node.output(0).get_tensor().set_names({name})
    return node


def foreign_inputs(model: ov.Model, known: Collection[str] = ()) -> set[str]:
    """The names of the inputs other than these and the `known` ones. An input may have several."""
    ours = {ROWS, LONG_CONTEXT, REPLACED, REPLACEMENTS, *known}
    names = {port.get_any_name() for port in model.inputs if ours.isdisjoint(port.get_names())}
    return {name for name in names if not name.startswith(LORA)}


def input_features(names: Collection[str]) -> set[Feature]:
    features = {Feature.INPUT_EMBEDDINGS} if REPLACED in names else set()
    return features | {Feature.LORA for name in names if name.startswith(LORA)}


def wanted_rows(steps: Sequence[Step[Any]]) -> list[int]:
    """Of `steps` laid end to end. A graph cannot give no rows, so it is then the last."""
    ends = list(accumulate(len(step.tokens) for step in steps))
    rows = [row for step, end in zip(steps, ends, strict=True) for row in range(end - step.logit_rows, end)]
    return rows or [ends[-1] - 1]


def optional_feeds(steps: Sequence[Step[Any]], inputs: dict[str, ov.ConstOutput]) -> dict[str, ArrayLike]:
    """For those of the `inputs` that only some models have. Each step's cache has its `spec`."""
    feeds: dict[str, ArrayLike] = {}
    if LONG_CONTEXT in inputs:
        feeds[LONG_CONTEXT] = [step.cache.spec.long_context for step in steps for _ in step.tokens]
    if REPLACED in inputs:
        begins = accumulate((len(step.tokens) for step in steps), initial=0)
        given = [(at, step.embeddings) for step, at in zip(steps, begins, strict=False) if step.embeddings]
        nothing = np.empty((0, inputs[REPLACEMENTS].get_partial_shape()[1].get_length()), np.float32)
        feeds[REPLACED] = [begin + index for begin, embeddings in given for index in embeddings.positions]
        feeds[REPLACEMENTS] = np.concatenate([nothing, *(embeddings.rows for _, embeddings in given)])
    return feeds
