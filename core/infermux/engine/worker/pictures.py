"""Runs the vision encoder on a picture when a step needs its rows, and so never on one that a cache holds."""

import time
from collections.abc import Collection, Iterator, Sequence

import attrs
import numpy as np

from infermux.contract.decoder import Embeddings
from infermux.contract.errors import InferenceError, reraised_as
from infermux.contract.protocols import Floats
from infermux.contract.vision import Vision
from infermux.engine.worker.queries import ImageRow, Key, Query, Slot

# Of pictures that no step is waiting for. A rewind or another question may need them again.
_KEPT_BYTES = 64 << 20


@attrs.define
class _Encoding:
    #: `None` once all are in `rows`.
    tiles: Iterator[Floats] | None
    rows: list[Floats] = attrs.Factory(list)


class Pictures:
    """Every method runs on the worker."""

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._encodings: dict[str, _Encoding] = {}  # By digest, least recently used first.
        self._needed: dict[Slot, Collection[str]] = {}

    def prepare(self, query: Query, count: int) -> bool:
        """Whether the query's next `count` tokens have their rows. If not, it encodes one more tile."""
        if not query.pictures:
            return True
        held = len(query.slot.ids)
        keys = query.ids[held : held + count]
        needed = self._needed[query.slot] = {key.digest: None for key in keys if isinstance(key, ImageRow)}
        for digest in needed:
            encoding = self._encodings.pop(digest, None) or _Encoding(
                self._vision.embed(query.pictures[digest])
            )
            if encoding.tiles is not None:
                started = time.perf_counter()
                with reraised_as(InferenceError, "The vision encoder failed"):
                    tile = next(encoding.tiles, None)
                query.embedding_seconds += time.perf_counter() - started
                if tile is None:
                    encoding.tiles = None
                else:
                    encoding.rows += list(tile)
            self._encodings[digest] = encoding
            if encoding.tiles is not None:
                return False
        return True

    def embeddings(self, keys: Sequence[Key]) -> Embeddings:
        """The rows of a step that is prepared."""
        images = {at: key for at, key in enumerate(keys) if isinstance(key, ImageRow)}
        rows = [self._encodings[key.digest].rows[key.index] for key in images.values()]
        return Embeddings(positions=list(images), rows=np.stack(rows))

    def forget_all_but(self, running: Collection[Slot]) -> None:
        """Keep the rows that those slots are about to use, and the latest others."""
        self._needed = {slot: needed for slot, needed in self._needed.items() if slot in running}
        needed = {digest for digests in self._needed.values() for digest in digests}
        size = 0
        for digest, encoding in reversed(list(self._encodings.items())):
            if digest not in needed:
                size += len(encoding.rows) * encoding.rows[0].nbytes if encoding.rows else 0
                if size > _KEPT_BYTES or encoding.tiles is not None:
                    del self._encodings[digest]
