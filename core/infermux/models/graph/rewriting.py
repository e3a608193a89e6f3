"""What the passes share."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import attrs

from infermux.contract.model.expert_layers import MixExperts
from infermux.contract.model.graph import Operation, Value


def rewrite(result: Value, rule: Callable[[Value], Value]) -> Value:
    """The graph with `rule(value)` in the place of each value. The rule sees inputs that are rewritten."""
    new: dict[Value, Value] = {}
    for value in result.history():
        new[value] = rule(attrs.evolve(value, inputs=tuple(new[x] for x in value.inputs)))
    return new[result]


def with_operations(result: Value, changes: Mapping[Value, Operation]) -> Value:
    """The same graph, with other operations for some of its values."""
    new: dict[Value, Value] = {}
    for value in result.history():
        new[value] = Value(
            changes.get(value, value.operation), tuple(new[x] for x in value.inputs), value.width
        )
    return new[result]


def readers_of(result: Value) -> Mapping[Value, list[Value]]:
    readers = defaultdict(list)
    for value in result.history():
        for source in value.inputs:
            readers[source].append(value)
    return readers


def routers_of(result: Value) -> set[Value]:
    """The values that choose among experts."""
    return {value.inputs[1] for value in result.history() if isinstance(value.operation, MixExperts)}
