"""What a job asks of the decoder, and the sequence that it asks about."""

from collections.abc import Mapping, Sequence

import attrs

from infermux.contract.decoder import Adapter, Cache
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture


@attrs.frozen
class ImageRow:
    """A token whose embedding is a row of a picture's. It equals no other picture's."""

    digest: str
    index: int
    token_id: int = attrs.field(eq=False)


#: What a position of a cache was computed from.
Key = int | ImageRow


@attrs.frozen(eq=False)
class Snapshot:
    """The recurrent state after the first `length` tokens. Forks share it."""

    length: int
    state: object
    #: It stands at a bookmark. The others only trail the end of the sequence.
    is_lasting: bool


@attrs.define(eq=False, kw_only=True)
class Slot:
    """The worker's view of one sequence."""

    adapter: Adapter | None = None
    is_long: bool = False
    cache: Cache | None = None
    ids: list[Key] = attrs.Factory(list)
    #: `[1, vocabulary]` after the latest prompt, which is the first `prompt_length` of `ids`.
    prompt_logits: Floats | None = None
    prompt_length: int = 0
    #: The `Query.ids` that `ids` are known to be the start of.
    source: list[Key] | None = None
    #: Shortest first.
    snapshots: list[Snapshot] = attrs.Factory(list)
    #: The lengths at which to take lasting snapshots, ascending.
    bookmarks: Sequence[int] = ()
    last_used: int = 0
    #: Its session has closed, and the prefix cache keeps it.
    is_closed: bool = False

    def is_like(self, other: "Slot") -> bool:
        """Whether the same ids give both the same cache."""
        return self.adapter is other.adapter and self.is_long == other.is_long


@attrs.define(eq=False)
class Query:
    """Asks for the logits after each of the last `rows` of `ids`."""

    slot: Slot
    #: It may grow for a later query, and never changes otherwise.
    ids: list[Key]
    rows: int = 1
    is_prompt: bool = False
    #: It is its job's only query, and nothing keeps its logits.
    is_transient: bool = False
    #: The length of the whole sequence, where `ids` are only its start.
    horizon: int = 0
    #: The lengths to which a later query is likely to return.
    bookmarks: Sequence[int] = ()
    #: Those that the `ImageRow`s among `ids` come from, by digest.
    pictures: Mapping[str, Picture] | None = None
    logits: Floats | None = None
    #: How many of `ids` the cache already held.
    reused: int | None = None
    runtime_seconds: float = 0.0
    embedding_seconds: float = 0.0

    @property
    def missing(self) -> int:
        """How many of `ids` are still to be computed, once the slot is aligned."""
        return len(self.ids) - len(self.slot.ids)
