"""What the CPU's library is told, as tables of 64-bit integers. Memory is passed by its address.

A *plan* lists *phases*. The threads share out a phase's *tasks*, and finish them all before any starts the
next phase. A task runs each of its phase's *steps*: a kernel with its arguments. The plan is made once, and
the *call* holds what differs from one run to the next.
"""

from enum import IntEnum, auto

#: A kernel's name, and then what it is compiled for, such as a width.
Kernel = tuple[str | int | float | None, ...]

#: Raise this whenever these tables or any kernel's arguments change. Libraries record it.
INTERFACE_VERSION = 1
#: Tokens in a page of the KV cache.
PAGE = 64
#: The most rows in a task of a matrix product, and of attention.
CHUNK_ROWS, TILE_ROWS = 96, 24
#: A lone row has fewer heads than a CPU has cores, so up to this many tasks share out its pages.
MOST_SLICES = 8
#: Words that follow a row's stretch of rounded inputs, and rows past the last that a product may read.
INPUT_HEADER, SPARE_ROWS = 24, 6


class _Fields(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Call(_Fields):
    # Counts.
    ONE = auto()
    ROWS = auto()
    ROW_CHUNKS = auto()
    #: The rows whose logits are wanted.
    WANTED = auto()
    WANTED_CHUNKS = auto()
    SEQUENCES = auto()
    TILES = auto()
    # Tables, with the fields below.
    ROW_TABLE = auto()
    SEQUENCE_TABLE = auto()
    TILE_TABLE = auto()


class Row(_Fields):
    TOKEN = auto()
    POSITION = auto()
    SEQUENCE = auto()
    #: In an encoder: the part of a pair.
    TYPE = auto()
    #: The address of a row that replaces its embedding, or 0.
    EMBEDDING = auto()
    #: In the table's nth entry: the nth row whose logits are wanted.
    WANTED = auto()


class Sequence(_Fields):
    FIRST_ROW = auto()
    ROWS = auto()
    SLICES = auto()
    #: The addresses of its recurrent state, and of its page table, which is `[pages, page groups]`.
    STATE = auto()
    PAGES = auto()


class Tile(_Fields):
    """Rows of one sequence that attend together."""

    FIRST_ROW = auto()
    ROWS = auto()
    SEQUENCE = auto()
    SLICE = auto()


class Phase(_Fields):
    """It has `min(call[UNIT] * TIMES, MOST) * EACH` tasks."""

    UNIT = auto()
    TIMES = auto()
    MOST = auto()
    EACH = auto()
    #: The address of its steps, each a kernel's number and the address of its arguments; and how many.
    STEP_TABLE = auto()
    STEPS = auto()


def head_bytes(size: int, cache_type: str) -> int:
    """One head's part of a page: keys as `[size, PAGE]`, values as `[PAGE, size]`, and any scales."""
    values = 2 * size * PAGE * {"float32": 4, "float16": 2, "int8": 1}[cache_type]
    return values + (2 * PAGE * 4 if cache_type == "int8" else 0)
