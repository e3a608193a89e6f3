"""The KV cache's pages. A head's keys lie as `[size, PAGE]`, so that each lane scores one token."""

import math

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import PAGE, Row, Sequence, head_bytes

_LARGEST_HALF = 65504.0


class Pages:
    """One layer's, of one sequence. Takes the next three arguments: its offset, its group, and the groups."""

    def __init__(self, task: Task, sequence: Expr, size: int) -> None:
        self._offset, self._group, self._groups = (task.integer() for _ in range(3))
        self._table = ir.memory(task.field(Sequence.PAGES, sequence), "int64")
        self._size, self._type = size, task.tuning.cache_type

    def head(self, page: Expr, head: Expr) -> "Head":
        address = self._table.load(page * self._groups + self._group) + self._offset
        return Head(ir.let(address + head * head_bytes(self._size, self._type)), self._size, self._type)


class Head:
    def __init__(self, address: Expr, size: int, cache_type: str) -> None:
        self.address = address
        #: The keys, and from `first_value` the values.
        self.items, self.first_value = ir.memory(address, cache_type), size * PAGE
        #: For each token's key, and from `PAGE` for its value.
        self.scales = ir.memory(address + 2 * size * PAGE) if cache_type == "int8" else None


@kernel
def append(task: Task, queries: int, keys: int, size: int) -> None:
    qkv = task.row((queries + 2 * keys) * size)
    pages = Pages(task, task.field(Row.SEQUENCE, task.number), size)
    page, place = ir.split(task.field(Row.POSITION, task.number), PAGE)
    key = ir.local(size, task.tuning.cache_type)
    with ir.loop(keys) as number:
        head = pages.head(page, number)
        targets = ((key, 0), (head.items, head.first_value + place * size))
        for part, (target, start) in enumerate(targets):
            source = ir.let((queries + part * keys + number) * size)
            scale = _scale(qkv, source, size) if head.scales else None
            if head.scales:
                head.scales.store(part * PAGE + place, scale)
            with ir.vectors(size) as (at, lanes):
                target.store(start + at, _narrow(qkv.load(source + at, lanes), task.tuning.cache_type, scale))
        with ir.loop(size) as at:
            head.items.store(at * PAGE + place, key.load(at))


def _scale(x: Array, start: Expr, size: int) -> Expr:
    largest = ir.Register(ir.splat(1e-20, math.gcd(size, 16)))
    with ir.vectors(size) as (at, lanes):
        largest.set(tirx.max(largest.get(), tirx.abs(x.load(start + at, lanes))))
    return ir.let(ir.reduce(largest.get(), tirx.max) / 127.0)


def _narrow(values: Expr, cache_type: str, scale: Expr) -> Expr:
    lanes = ir.lanes_of(values)
    if cache_type == "int8":
        values = ir.nearest_integer(values / ir.splat(scale, lanes))
    elif cache_type == "float16":
        values = tirx.max(ir.splat(-_LARGEST_HALF, lanes), tirx.min(ir.splat(_LARGEST_HALF, lanes), values))
    return ir.cast(values, cache_type)
