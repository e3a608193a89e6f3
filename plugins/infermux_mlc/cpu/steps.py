"""What a plan is made of: see `format/call.py`."""

import attrs

from infermux_mlc.format.call import Call, Kernel

_UNBOUNDED = 1 << 40


@attrs.frozen
class Rows:
    """One of a call's counts, times a number. An expert's layer has several *slots* for each row."""

    unit: Call
    times: int = 1


@attrs.frozen(kw_only=True)
class Tasks:
    rows: Rows
    most: int = _UNBOUNDED
    each: int = 1


@attrs.define(kw_only=True, eq=False)
class Buffer:
    """Memory between steps. Its size follows the largest call so far."""

    rows: Rows
    bytes_a_row: int
    spare_bytes: int = 0


#: A number, a buffer, a tensor's name, or the names of tensors whose addresses make a table.
Argument = int | Buffer | str | tuple[str, ...]


@attrs.frozen
class Step:
    kernel: Kernel
    arguments: tuple[Argument, ...]


@attrs.frozen
class Phase:
    tasks: Tasks
    steps: list[Step]


@attrs.define(kw_only=True)
class PageGroup:
    """The layers that have one window. A page holds the same tokens for all of them."""

    window: int | None
    page_bytes: int = 0


@attrs.frozen(kw_only=True)
class Plan:
    phases: list[Phase]
    result: Buffer
    page_groups: list[PageGroup]
    #: Of one sequence's recurrent state.
    state_bytes: int

    @property
    def kernels(self) -> list[Kernel]:
        """Sorted, so that models which need the same share a library."""
        return sorted({step.kernel for phase in self.phases for step in phase.steps}, key=repr)
