"""Drops the rows whose logits nobody wants, as soon as no later token depends on them."""

import attrs

from infermux.contract.model.graph import Value, WantedRows


def drop_unwanted_rows(result: Value) -> Value:
    history = result.history()
    whole: set[Value] = set()
    for value in reversed(history):
        if value.operation.needs_all_rows or value in whole:
            whole.update((value, *value.inputs))
    picked: dict[Value, Value] = {}
    for value in history:
        if value in whole:
            picked[value] = Value(WantedRows(), (value,), value.width)
        else:
            picked[value] = attrs.evolve(value, inputs=tuple(picked[x] for x in value.inputs))
    return picked[result]


def whole_rows_first(result: Value) -> list[Value]:
    """The graph in an order where all that follows the first `WantedRows` has only the wanted rows."""
    is_picked: dict[Value, bool] = {}
    for value in result.history():
        is_picked[value] = isinstance(value.operation, WantedRows) or any(map(is_picked.get, value.inputs))
    return sorted(is_picked, key=is_picked.__getitem__)
