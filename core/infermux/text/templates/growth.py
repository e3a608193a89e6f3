"""Bounds on the results of the operations that can make much from little, known before they run."""

import re
from collections.abc import Sequence, Sized
from typing import Any

from infermux.text.templates.budget import Budget, largest_number

_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
_FIELD = re.compile(r"\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|%(?:\([^)]*\))?[-+#*. 0-9]*")
_NUMBER = re.compile(r"[0-9]+")
_DEEPEST_INDENT = 4


def require_room_for_call(budget: Budget, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """For a filter or a method of `subject`. All others make at most a few times what they are given."""
    size, given = budget.size_of(subject), budget.size_of(arguments)
    budget.require(size)
    budget.require(given)
    if name in _PADDING:
        budget.require(largest_number(arguments) * (1 + given))
    elif name == "round":
        budget.require_bits(largest_number(arguments))
    elif name in ("format", "format_map"):
        _require_room_for_fields(budget, str(subject), arguments)
    elif name == "replace":
        old, new, *_ = *map(str, arguments), "", ""
        text = str(subject)
        budget.require(max(text.count(old) * len(new), text.count(new) * len(old) if new else 0))
    elif name in ("indent", "expandtabs"):
        text = str(subject)
        budget.require((1 + len(text.splitlines()) + text.count("\t")) * _width(budget, arguments))
    elif name == "tojson":
        budget.require(size // _DEEPEST_INDENT * _width(budget, arguments) // _DEEPEST_INDENT)
    elif name == "translate":
        budget.require(size * given)
    elif name == "sum" and isinstance(subject, Sized) and given:
        budget.require(len(subject) * size // 1000)  # Lists are copied for each item.


def require_room_for_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        power = left.bit_length() * right if operator == "**" and abs(left) > 1 else 0
        budget.require_bits(max(power, left.bit_length() + right.bit_length()))
    elif operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        budget.require(count * budget.size_of(repeated) if isinstance(count, int) else 0)
    elif operator == "%" and isinstance(left, str | bytes):
        _require_room_for_fields(budget, str(left), right if isinstance(right, tuple) else [right])


def _width(budget: Budget, arguments: Sequence[Any]) -> int:
    texts = (item for value in arguments for item in (value if isinstance(value, list | tuple) else [value]))
    return max([largest_number(arguments), *(len(text) for text in texts if isinstance(text, str))])


def _require_room_for_fields(budget: Budget, format: str, arguments: Sequence[Any]) -> None:
    fields, given = _FIELD.findall(format), budget.size_of(arguments)
    widths = [int(number[:20]) for field in fields for number in _NUMBER.findall(field)]
    if any("*" in field or "{" in field[1:] for field in fields):  # The width is an argument.
        widths += [int(number[:20]) * len(fields) for number in _NUMBER.findall(str(arguments))]
    budget.require(sum(widths) + len(fields) * given // _DEEPEST_INDENT)
