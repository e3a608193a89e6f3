"""What fills the KV cache's pages. The runtime fixes these signatures, but never looks inside a page.

So a head's keys lie as `[size, PAGE]`, and one vector scores a whole page. Values lie as `[PAGE, size]`.
"""

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.format.program import PAGE, Heads


def pages_argument(heads: Heads) -> Array:
    return ir.tensor([ir.size("pages"), 2, heads.keys, PAGE, heads.size])


def keys_at(heads: Heads, page: Expr, head: Expr) -> Expr:
    return (page * (2 * heads.keys) + head) * (PAGE * heads.size)


def values_at(heads: Heads, page: Expr, head: Expr) -> Expr:
    return keys_at(heads, page, head + heads.keys)


def put(heads: Heads, pages: Array, slot: Expr, keys: Array, values: Array, row: Expr) -> None:
    """Write one token's keys and values."""
    page, place = ir.let(slot // PAGE), ir.let(slot % PAGE)
    with ir.loop(heads.keys) as head:
        source = (row * heads.keys + head) * heads.size
        with ir.loop(heads.size) as at:
            pages.store(keys_at(heads, page, head) + at * PAGE + place, keys.load(source + at))
        with ir.vectors(heads.size) as (at, lanes):
            pages.store(
                values_at(heads, page, head) + place * heads.size + at, values.load(source + at, lanes)
            )


@ir.kernel
def append(heads: Heads) -> None:
    rows, pages = ir.size("rows"), pages_argument(heads)
    keys, values = (ir.tensor([rows, heads.keys, heads.size]) for _ in range(2))
    slots = ir.tensor([rows], "int32", is_view=True)
    ir.each_row(rows, lambda row: put(heads, pages, ir.index(slots.load(row)), keys, values, row))


@ir.kernel
def copy_page(heads: Heads) -> None:
    pages = pages_argument(heads)
    source, target, _length = (ir.scalar("int64") for _ in range(3))
    with ir.vectors(2 * heads.keys * PAGE * heads.size) as (at, lanes):
        pages.store(keys_at(heads, target, 0) + at, pages.load(keys_at(heads, source, 0) + at, lanes))


@ir.kernel
def split(heads: Heads) -> None:
    rows = ir.size("rows")
    qkv, _positions = ir.tensor([rows, heads.count, heads.size]), ir.tensor([rows], "int32", is_view=True)
    counts = (heads.queries, heads.keys, heads.keys)
    parts = [ir.tensor([rows, count, heads.size]) for count in counts]
    _rotates = ir.scalar("int64")

    def body(row: Expr) -> None:
        for number, (part, count) in enumerate(zip(parts, counts, strict=True)):
            start = (row * heads.count + sum(counts[:number])) * heads.size
            with ir.vectors(count * heads.size) as (at, lanes):
                part.store(row * count * heads.size + at, qkv.load(start + at, lanes))

    ir.each_row(rows, body)
