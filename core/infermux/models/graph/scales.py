"""Folds constant factors into weights, where they cost nothing.

A factor on the embeddings is never applied: the residual stream stays divided by it, and what reads or writes
the stream makes up for that. So a tied table serves as it is at both ends, and Gemma's large activations fit
in float16.
"""

import attrs

from infermux.contract.model.graph import Add, LayerNormalize, Normalize, Project, Scale, Value, Weigh


def fold_scales(result: Value) -> Value:
    # For each value, one that it is a multiple of, and the factor.
    folded: dict[Value, tuple[Value, float]] = {}
    settled: dict[Value, Value] = {}

    def settle(value: Value) -> Value:
        if value not in settled:
            settled[value] = _times(*folded[value])
        return settled[value]

    for value in result.history():
        inputs = [folded[x] for x in value.inputs]
        match value.operation, inputs:
            case Scale(factor), [(x, pending)] if factor > 0:
                folded[value] = x, pending * factor
            case ((Normalize() | LayerNormalize() as norm), [(x, pending)]):
                norm = attrs.evolve(norm, epsilon=norm.epsilon / pending**2)
                folded[value] = Value(norm, (x,), value.width), 1
            case Weigh(), [(x, pending)]:
                folded[value] = attrs.evolve(value, inputs=(x,)), pending
            case Add(), [(x, pending), (y, other)]:
                folded[value] = x + _times(y, other / pending), pending
            case _:
                folded[value] = attrs.evolve(value, inputs=tuple(map(settle, value.inputs))), 1
    return settle(result)


def _times(x: Value, factor: float) -> Value:
    match x.operation:
        case _ if factor == 1:
            return x
        case Normalize() as norm:
            return attrs.evolve(x, operation=attrs.evolve(norm, gain=norm.gain * factor))
        case Project(is_head=False) as project:
            modules = tuple(attrs.evolve(module, gain=module.gain * factor) for module in project.modules)
            return attrs.evolve(x, operation=attrs.evolve(project, modules=modules))
        case Project(modules=[head]) if not head.biased:  # Its weights may be the embeddings too.
            return attrs.evolve(x, inputs=(_times(x.inputs[0], factor),))
    return x * factor
