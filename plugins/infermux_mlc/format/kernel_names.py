"""What the functions of an encoder's library are called."""

import attrs

from infermux_mlc.format.program import Node, Program

# These only copy rows, which NumPy does.
_LOOKUPS = ("position_embedding", "type_embedding")


def kernel_names(program: Program) -> list[str | None]:
    """For each node, if it has a kernel. Nodes that differ only in their inputs and weights share one."""
    numbers: dict[Node, int] = {}
    shapes = (attrs.evolve(node, inputs=(), weights=None) for node in program.nodes)
    return [
        None if node.operation in _LOOKUPS else f"{node.operation}_{numbers.setdefault(node, len(numbers))}"
        for node in shapes
    ]
