"""What a kernel is given: see `format/call.py`."""

import itertools
from collections.abc import Callable

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.call import Call, Row, Sequence, Tile

_TABLES = {Row: Call.ROW_TABLE, Sequence: Call.SEQUENCE_TABLE, Tile: Call.TILE_TABLE}


class Task:
    def __init__(self, arguments: Expr, call: Expr, number: Expr, tuning: Tuning) -> None:
        #: For most kernels, a row.
        self.number = number
        self.tuning = tuning
        self._arguments, self._call = ir.memory(arguments, "int64"), ir.memory(call, "int64")
        self._read = itertools.count()

    def integer(self) -> Expr:
        """The step's next argument."""
        return ir.let(self._arguments.load(next(self._read)))

    def array(self, dtype: str = "float32") -> Array:
        """The step's next argument."""
        return ir.memory(self.integer(), dtype)

    def row(self, width: int) -> Array:
        """This task's row of the step's next argument."""
        return ir.memory(self.integer() + self.number * (4 * width))

    def rows(self) -> Expr:
        """From the step's next two arguments: one of the call's counts, and what multiplies it."""
        return ir.let(self.count(self.integer()) * self.integer())

    def count(self, unit: Expr) -> Expr:
        return ir.let(self._call.load(unit))

    def field(self, field: Row | Sequence | Tile, entry: Expr) -> Expr:
        table = ir.memory(self._call.load(_TABLES[type(field)]), "int64")
        return ir.let(table.load(entry * len(type(field)) + int(field)))


#: By name. Each takes a `Task`, and then the rest of its `Kernel`.
KERNELS: dict[str, Callable[..., None]] = {}


def kernel(write: Callable[..., None]) -> Callable[..., None]:
    KERNELS[write.__name__] = write
    return write
