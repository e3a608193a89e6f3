"""Puts the pictures of a chat in the place of their tokens."""

import time
from collections.abc import Generator, Sequence

import numpy as np

from infermux.contract.errors import InferenceError, InputError, reraised_as
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture, Vision
from infermux.engine.history.chat import ChatHistory
from infermux.engine.history.raw import History
from infermux.engine.worker.queries import ImageRow, Key, Query

_KEPT_BYTES = 64 << 20


class ImageEmbedder:
    """Keeps the latest pictures' rows, which every turn needs again. It runs on the worker."""

    def __init__(self) -> None:
        self._rows: dict[str, Floats] = {}  # Least recently used first.

    def keys(self, history: History) -> Generator[Sequence[Query], None, tuple[list[Key], float]]:
        """The ids of `history` with its pictures in place, and the milliseconds that those took."""
        started = time.perf_counter()
        keys: list[Key] = list(history.ids)
        if isinstance(history, ChatHistory) and (vision := history.template.vision):
            rows: list[ImageRow] = []
            for picture in history.pictures:
                embedded = yield from self._embed(vision, picture)
                rows += (ImageRow(picture.digest, *entry, vision.token_id) for entry in enumerate(embedded))
            positions = history.image_positions if rows else []
            if len(positions) != len(rows):
                raise InputError(f"The prompt has {len(positions)} image tokens, and its images {len(rows)}.")
            for position, row in zip(positions, rows, strict=True):
                keys[position] = row
        return keys, (time.perf_counter() - started) * 1000

    def _embed(self, vision: Vision, picture: Picture) -> Generator[Sequence[Query], None, Floats]:
        if (rows := self._rows.pop(picture.digest, None)) is None:
            tiles = []
            with reraised_as(InferenceError, "The vision encoder failed"):
                for tile in vision.embed(picture):
                    tiles.append(tile)
                    yield ()  # Other sessions get a step, and a cancel is seen.
            rows = np.concatenate(tiles)
        while self._rows and sum(kept.nbytes for kept in self._rows.values()) + rows.nbytes > _KEPT_BYTES:
            del self._rows[next(iter(self._rows))]
        self._rows[picture.digest] = rows
        return rows
