"""Keeps the residual stream times a Hadamard matrix, which spreads its outliers at no cost at run time.

That leaves each row's length as it is, so an RMS norm still works once its weights are moved into the matrix
that reads it. The head then differs from the embeddings, even where the checkpoint ties them.
"""

import attrs

from infermux.contract.model.graph import Add, Embed, Normalize, Operation, Project, Value, WantedRows
from infermux.models.graph.rewriting import readers_of, with_operations


def spread_stream(result: Value) -> Value | None:
    """`None` unless all that meets the stream is a matrix, or a norm that only matrices read."""
    readers, changes = readers_of(result), dict[Value, Operation]()
    stream: set[Value] = set()

    def change_matrix(value: Value, **changed: Normalize | bool) -> bool:
        project = changes.get(value, value.operation)
        if not isinstance(project, Project) or project.lora_rank:
            return False
        changes[value] = attrs.evolve(project, **changed)  # type: ignore[arg-type]
        return True

    for value in result.history():
        operation = value.operation
        if isinstance(operation, Embed):
            changes[value] = attrs.evolve(operation, is_spread=True)
            stream.add(value)
        elif stream.isdisjoint(value.inputs):
            continue
        elif isinstance(operation, Add | WantedRows):
            writers = [x for x in value.inputs if x not in stream]
            if not all(len(readers[x]) == 1 and change_matrix(x, writes_spread=True) for x in writers):
                return None
            stream.add(value)
        elif isinstance(operation, Normalize):
            if not all(change_matrix(x, reads_spread=operation) for x in readers[value]):
                return None
            changes[value] = Normalize(weight=None, epsilon=operation.epsilon)
        else:
            return None
    return with_operations(result, changes)
