"""Every operation that a text model's graph can hold."""

from typing import Protocol, TypeVar

from infermux.contract.experts import ExpertOperations
from infermux.contract.operations import DENSE_OPERATIONS, MoreOperations
from infermux.contract.recurrence import RECURRENT_OPERATIONS, RecurrentOperations

T = TypeVar("T")

#: The methods of `AllOperations`.
ALL_OPERATIONS = frozenset(
    {*DENSE_OPERATIONS, *RECURRENT_OPERATIONS, "experts"}
    | {"grouped_columns", "multiply_groups", "shared_attention", "sink_attention", "weigh"}
)


class AllOperations(MoreOperations[T], RecurrentOperations[T], ExpertOperations[T], Protocol[T]):
    """A backend has any of these, and names them in `Backend.operations`."""
