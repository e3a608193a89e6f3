"""Turns a family's plain steps into the few large operations that runtimes have fast kernels for."""

from typing import cast

import attrs

from infermux.contract.model.graph import (
    Apply,
    Attend,
    AttendShared,
    Columns,
    Concatenate,
    Gate,
    Multiply,
    Normalize,
    NormalizeGroups,
    Project,
    Value,
)
from infermux.models.graph.rewriting import readers_of, rewrite, routers_of


def fuse(result: Value) -> Value:
    result = _stack_projections(rewrite(result, _take_in_head_norms))
    return rewrite(rewrite(result, _take_in_gate), _join_adjacent)


def _take_in_head_norms(value: Value) -> Value:
    if isinstance(value.operation, AttendShared):
        queries, earlier = value.inputs
        norm = _head_norm(queries, cast(Attend, earlier.operation).head_size)
        return (
            Value(AttendShared(query_norm=norm), (*queries.inputs, earlier), value.width) if norm else value
        )
    if not isinstance(attend := value.operation, Attend):
        return value
    queries, keys, values = value.inputs[0].inputs
    query_norm, key_norm = (_head_norm(x, attend.head_size) for x in (queries, keys))
    if not (query_norm and key_norm):
        return value
    qkv = attrs.evolve(value.inputs[0], inputs=(*queries.inputs, *keys.inputs, values))
    return Value(attrs.evolve(attend, query_norm=query_norm, key_norm=key_norm), (qkv,), value.width)


def _head_norm(x: Value, head_size: int) -> Normalize | None:
    match x.operation:
        case NormalizeGroups(norm=norm, size=size) if size == head_size:
            return norm
        case Normalize() as norm if x.width == head_size:
            return norm
    return None


def _stack_projections(result: Value) -> Value:
    """Those that read the same value become one product, and each of them some of its columns."""
    readers, new = readers_of(result), dict[Value, Value]()
    apart = routers_of(result)  # They keep more bits than their neighbours.
    for value in result.history():
        if value not in new:
            new[value] = attrs.evolve(value, inputs=tuple(new[x] for x in value.inputs))
        rivals = {x: p for x in readers[value] if isinstance(p := x.operation, Project) and not p.is_head}
        rivals = {x: project for x, project in rivals.items() if x not in apart}
        if len(rivals) > 1:
            project = Project(modules=tuple(module for rival in rivals.values() for module in rival.modules))
            stacked, start = Value(project, (new[value],), project.shape[0]), 0
            for rival in rivals:
                new[rival] = Value(Columns(start), (stacked,), rival.width)
                start += rival.width
    return new[result]


def _take_in_gate(value: Value) -> Value:
    match value:
        case Value(Multiply(), [Value(Apply("silu" | "gelu_tanh" as function), [gate]), up]):
            if both := _joined(gate, up):
                return Value(Gate(function), (both,), value.width)
    return value


def _join_adjacent(value: Value) -> Value:
    if not isinstance(value.operation, Concatenate):
        return value
    parts = [value.inputs[0]]
    for part in value.inputs[1:]:
        parts[-1:] = [both] if (both := _joined(parts[-1], part)) else [parts[-1], part]
    return attrs.evolve(value, inputs=tuple(parts)) if len(parts) > 1 else parts[0]


def _joined(first: Value, second: Value) -> Value | None:
    """The two as one, if they are neighbouring columns of the same value."""
    if not isinstance(columns := first.operation, Columns) or first.inputs != second.inputs:
        return None
    if second.operation != Columns(columns.start + first.width):
        return None
    width, [source] = first.width + second.width, first.inputs
    return source if width == source.width else attrs.evolve(first, width=width)
