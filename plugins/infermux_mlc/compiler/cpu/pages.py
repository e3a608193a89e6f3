"""What fills the KV cache's pages. The runtime fixes these signatures, but never looks inside a page.

So a head's keys lie as `[size, PAGE]`, and one vector scores a whole page. Values lie as `[PAGE, size]`.
"""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.program import PAGE, Heads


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
def split_and_rotate(heads: Heads) -> None:
    rows, size, half = ir.size("rows"), heads.size, heads.size // 2
    all_heads = heads.queries + 2 * heads.keys
    qkv, positions = ir.tensor([rows, all_heads, size]), ir.tensor([rows], "int32", is_view=True)
    queries, keys, values = (
        ir.tensor([rows, count, size]) for count in (heads.queries, heads.keys, heads.keys)
    )
    frequencies = ir.tensor([half])

    def body(row: Expr) -> None:
        cosines, sines = ir.local(half), ir.local(half)
        with ir.loop(half) as at:
            angle = ir.let(ir.cast(positions.load(row), "float32") * frequencies.load(at))
            cosines.store(at, tirx.cos(angle))
            sines.store(at, tirx.sin(angle))
        for out, first, count in ((queries, 0, heads.queries), (keys, heads.queries, heads.keys)):
            with ir.loop(count) as head, ir.vectors(half) as (at, lanes):
                source, target = (
                    (row * all_heads + first + head) * size + at,
                    (row * count + head) * size + at,
                )
                low, high = ir.let(qkv.load(source, lanes)), ir.let(qkv.load(source + half, lanes))
                cosine, sine = cosines.load(at, lanes), sines.load(at, lanes)
                out.store(target, low * cosine - high * sine)
                out.store(target + half, high * cosine + low * sine)
        with ir.vectors(heads.keys * size) as (at, lanes):
            source = (row * all_heads + heads.queries + heads.keys) * size + at
            values.store(row * heads.keys * size + at, qkv.load(source, lanes))

    ir.each_row(rows, body)
