"""How a model sees."""

from collections.abc import Iterator
from typing import Protocol

import attrs
import numpy as np
from numpy.typing import NDArray


@attrs.frozen(kw_only=True)
class Picture:
    """An image as a person sees it. Two are equal if their pixels are."""

    #: `[height, width, 3]`, upright, in RGB, and read-only.
    pixels: NDArray[np.uint8] = attrs.field(eq=False, repr=False)
    digest: str


class Vision(Protocol):
    """The part of a vision-language model that turns pictures into embeddings."""

    #: What the chat template writes for an image.
    marker: str
    #: Each of these in a picture's text takes the next of its rows.
    token_id: int

    def text_for(self, picture: Picture) -> str:
        """The text, with control tokens, that replaces `marker`. It is quick, and runs on any thread."""

    def embed(self, picture: Picture) -> Iterator[NDArray[np.float32]]:
        """The picture's rows, a few at a time so that a cancel need not wait. It runs on the worker."""

    def close(self) -> None: ...
