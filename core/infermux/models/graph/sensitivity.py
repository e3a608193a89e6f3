"""Marks the matrices that int4 keeps at 8 bits."""

import math

import attrs

from infermux.contract.model.graph import Apply, Attend, Gate, Multiply, Project, Value
from infermux.models.graph.rewriting import routers_of, with_operations

# Of the layers' weights.
_SHARE = 0.17
# Attention with fewer weights is too narrow for errors to average out, and costs next to nothing to keep.
_NARROW = 1 << 16


def mark_sensitive(result: Value) -> Value:
    """The head, routers, and those whose rounding costs the most accuracy a byte, as far as the share goes.

    No later layer corrects the last feed-forward blocks, which write straight to the logits. Next come the
    queries, keys and values, most of all in the middle layers, where attention is sharpest.
    """
    history = result.history()
    projections = {x: x.operation for x in history if isinstance(x.operation, Project)}
    sizes = {x: math.prod(project.shape) for x, project in projections.items() if not project.is_head}
    downs = [x for x in sizes if isinstance(x.inputs[0].operation, Gate | Apply | Multiply)]
    qkvs = [qkv for x in history if isinstance(x.operation, Attend) for qkv in _projection_before(x)]
    from_the_middle = sorted(range(len(qkvs)), key=lambda index: abs(index - len(qkvs) / 2))
    ranked = [x for down in downs[-1:] for x in (down, *_projection_before(down))]
    ranked += [*downs[-2:-1], *(qkvs[index] for index in from_the_middle)]

    kept = {qkv: sizes[qkv] for qkv in qkvs if sizes[qkv] < _NARROW}
    kept |= {router: sizes[router] for router in routers_of(result) & sizes.keys()}
    room = _SHARE * sum(sizes.values())
    for x in ranked:
        if sum(kept.values()) + sizes[x] <= room:
            kept[x] = sizes[x]
    marked = {x: attrs.evolve(p, sensitive=True) for x, p in projections.items() if x in kept or p.is_head}
    return with_operations(result, marked)


def _projection_before(x: Value) -> list[Value]:
    """The nearest along first inputs, if there is one."""
    while x.inputs:
        x = x.inputs[0]
        if isinstance(x.operation, Project):
            return [x]
    return []
