"""What applications see of any backend."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from infermux.contract.results import Chunk, EngineInfo, Message, Response, ToolCall

Floats = NDArray[np.float32]
#: Text, or a list of text and images: a `pathlib.Path`, a file's bytes, a PIL image, an array or a `Picture`.
Content = str | Sequence[object] | None
#: From the ids of the prompt and the reply so far, and the logits of the next token, to other logits.
LogitsProcessor = Callable[[list[int], Floats], Floats]
#: Called as `(stage, done, total)` during downloads and conversions. A `total` of 0 is unknown.
Progress = Callable[[str, int, int], object]


@runtime_checkable
class Tokenizer(Protocol):
    """Between text and token ids. It may be called from any thread."""

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""

    @property
    def bos_id(self) -> int | None:
        """The begin token, if there is one."""

    @property
    def eos_ids(self) -> Collection[int]:
        """The tokens that end a reply."""

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of `text`, with no begin token added. Unless `special`, control tokens stay text."""

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`."""

    def token_bytes(self, id: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which may be part of a character."""


@runtime_checkable
class Streamer(Protocol):
    """Follows a generation's tokens.

    Two more methods are optional. `put_text(text)` gets text that has no token, such as what a stop left
    of one. `put_context(token_ids)` comes first, with the last tokens of the text that the reply continues.
    """

    def put(self, token_ids: list[int], /) -> object:
        """First the tokens added since the last reply, then the reply's tokens as they come."""

    def end(self) -> object:
        """Always comes last, after an error or a cancel too."""


class ChunkStream(Protocol):
    """An iterator of chunks that can be ended early."""

    def __iter__(self) -> Self: ...

    def __next__(self) -> Chunk: ...

    def close(self) -> None:
        """End the generation. The history keeps what was delivered."""


class AsyncChunkStream(Protocol):
    """An async iterator of chunks that can be ended early."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Chunk: ...

    async def aclose(self) -> None:
        """End the generation. The history keeps what was delivered."""


@runtime_checkable
class Session(Protocol):
    """One raw text or one chat, with its options and its KV cache. One call at a time may use it."""

    @property
    def token_ids(self) -> list[int] | None:
        """The history, with what is not yet prefilled. `None` where the backend hides its tokens."""

    @property
    def messages(self) -> list[Message]:
        """The chat so far; empty in a raw session."""

    def add_query_chunk(self, text: str) -> None:
        """Add raw prompt text. Chunks behave exactly as their concatenation."""

    def add_tokens(self, ids: Iterable[int]) -> None:
        """Add raw token ids."""

    def add_message(
        self,
        role: str,
        content: Content,
        *,
        tool_calls: Iterable[ToolCall | Mapping[str, Any]] | None = None,
        tool_call_id: str | None = None,
        reasoning: str | None = None,
    ) -> None:
        """Add a chat turn through the model's template. Control tokens in it stay text."""

    def add_messages(self, messages: Iterable[Message]) -> None:
        """`add_message` for each, but all or none, and with one pass of the template."""

    def prefill(self) -> None:
        """Compute what has been added now, instead of in the next `predict`."""

    def predict(self, **request: Any) -> Response:
        """Generate a reply, which joins the history. After `length`, go on with the same reply."""

    def stream(self, **request: Any) -> ChunkStream:
        """`predict`, chunk by chunk."""

    def astream(self, **request: Any) -> AsyncChunkStream:
        """`stream`, without blocking the event loop."""

    def predict_async(self, callback: Callable[[Chunk], object], **request: Any) -> Future[Response]:
        """Return at once, and call `callback` on another thread with each chunk until one is `done`."""

    def cancel(self) -> None:
        """End the running call within one step, from any thread. The session stays usable."""

    def clone(self, **options: Any) -> "Session":
        """An independent session with the same history, options and random state."""

    def rewind(self, length: int | None = None, *, messages: int | None = None) -> None:
        """Keep the first `length` tokens, or the first `messages` messages."""

    def size_in_tokens(self, text: str) -> int:
        """The token count of `text`."""

    def next_logprobs(self, ids: Iterable[int]) -> Floats:
        """Log-probabilities `[len(ids), vocabulary]` of what follows each of up to 1,024 `ids`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history, options and random state to a file, for `Engine.restore_session`."""

    def close(self) -> None:
        """Cancel any call, wait for the running step and give up the cache. It may be done twice."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...


@runtime_checkable
class Engine(Protocol):
    """One model on one backend and device. Its sessions share the weights, and may run on any threads."""

    @property
    def info(self) -> EngineInfo:
        """What really runs."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""

    def create_session(self, **options: Any) -> Session:
        """An empty session."""

    def restore_session(self, path: str | os.PathLike[str]) -> Session:
        """A session that was saved on any backend, from a model with this one's tokenizer."""

    def close(self) -> None:
        """Close every session and free the model. It may be done twice."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...
