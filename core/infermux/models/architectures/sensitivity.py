"""Which of the layers' matrices int4 keeps at 8 bits."""

from infermux.models.architectures.blueprint import Blueprint

# Of the layers' weights.
_SHARE = 0.17
# Attention with fewer weights is too narrow for errors to average out, and costs next to nothing to keep.
_NARROW = 1 << 16


def sensitive_matrices(blueprint: Blueprint) -> set[str]:
    """The names of those whose rounding costs the most accuracy a byte, as many as fit the share.

    No later layer corrects the last feed-forward blocks, which write straight to the logits. Next come the
    queries, keys and values, most of all in the middle layers, where attention is sharpest.
    """
    layers = [blueprint.projections(index) for index in range(len(blueprint.layers))]
    from_the_middle = sorted(range(len(layers)), key=lambda index: abs(index - len(layers) / 2))
    ranked = [layers[-1].down, layers[-1].gate_up, *(layer.down for layer in layers[-2:-1])]
    ranked += [layers[index].qkv for index in from_the_middle]
    kept = {layer.qkv.name: layer.qkv.size for layer in layers if layer.qkv.size < _NARROW}
    room = _SHARE * sum(matrix.size for layer in layers for matrix in layer)
    for matrix in ranked:
        if sum(kept.values()) + matrix.size <= room:
            kept[matrix.name] = matrix.size
    return set(kept)
