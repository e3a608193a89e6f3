"""One thread that runs the encoder, on batches made from the texts of every call that is waiting."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

from infermux.contract.encoder import Encoder, TextBatch
from infermux.contract.errors import ClosedError, InferenceError, reraised_as
from infermux.contract.protocols import Floats
from infermux.pipelines.base import milliseconds_since
from infermux.pipelines.embedding.tokens import Tokens

# Where batches are padded, a text joins one only if padding adds at most this share to it, or so few tokens.
_MOST_PADDING, _FREE_PADDING = 0.25, 8


@attrs.frozen(kw_only=True, eq=False)
class Part:
    """What one batch did for one call."""

    indices: list[int]
    rows: Floats
    #: The whole batch's time in the runtime, in milliseconds.
    in_runtime: float


@attrs.define(eq=False)
class _Call:
    texts: Sequence[Tokens]
    pool: Callable[[Floats], Floats]
    #: The indices of the texts that no batch has taken, with the longest last.
    waiting: list[int]
    parts: queue.SimpleQueue[Part | BaseException] = attrs.Factory(queue.SimpleQueue)


class Batcher:
    """Calls take turns to lead a batch, so a short one never waits for the whole of a long one."""

    def __init__(self, encoder: Encoder, description: str) -> None:
        self._description = description
        self._lock = threading.Lock()
        self._calls: deque[_Call] = deque()
        self._is_closed = False
        # Some runtimes tie their pools of threads to the thread that calls them.
        self._thread = ThreadPoolExecutor(1, "infermux-encoder")
        self.encoder = encoder

    def run(self, texts: Sequence[Tokens], pool: Callable[[Floats], Floats]) -> Generator[Part, None, None]:
        """`pool` of each text's rows, as they are ready. Closing the iterator drops the texts that remain."""
        call = _Call(texts, pool, sorted(range(len(texts)), key=lambda index: len(texts[index].ids)))
        try:
            with self._lock:
                if self._is_closed:
                    raise self._closed()
                self._calls.appendleft(call)
                self._thread.submit(self._work)
            missing = len(texts)
            while missing:
                if isinstance(part := call.parts.get(), BaseException):
                    raise part
                missing -= len(part.indices)
                yield part
        finally:
            with self._lock:
                call.waiting.clear()

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            while self._calls:
                self._calls.pop().parts.put(self._closed())
        self._thread.submit(self.encoder.close)
        self._thread.shutdown()

    def _closed(self) -> ClosedError:
        return ClosedError(f"{self._description} is closed.")

    def _work(self) -> None:
        while taken := self._take():
            try:
                with reraised_as(InferenceError, f"{self._description} failed"):
                    self._encode(taken)
            except BaseException as error:
                for call in taken:
                    call.parts.put(error)

    def _take(self) -> dict[_Call, list[int]]:
        """The longest text of the call whose turn it is, and all that fit beside it."""
        with self._lock:
            self._calls = deque(call for call in self._calls if call.waiting)
            taken: dict[_Call, list[int]] = {}
            lengths: list[int] = []
            for call in self._calls:
                while call.waiting and self._fits(lengths, length := len(call.texts[call.waiting[-1]].ids)):
                    taken.setdefault(call, []).append(call.waiting.pop())
                    lengths.append(length)
            self._calls.rotate(-1)
            return taken

    def _fits(self, lengths: list[int], length: int) -> bool:
        if not lengths:
            return True
        if not self.encoder.pads:
            return sum(lengths) + length <= self.encoder.batch_tokens
        shortest, longest = min(*lengths, length), max(*lengths, length)
        is_alike = longest - shortest <= max(_FREE_PADDING, _MOST_PADDING * shortest)
        return is_alike and (len(lengths) + 1) * longest <= self.encoder.batch_tokens

    def _encode(self, taken: dict[_Call, list[int]]) -> None:
        texts = [call.texts[index] for call, indices in taken.items() for index in indices]
        batch = TextBatch(
            tokens=np.concatenate([text.ids for text in texts]),
            types=np.concatenate([text.types for text in texts]),
            lengths=np.array([len(text.ids) for text in texts], np.int32),
        )
        started = time.perf_counter()
        states = self.encoder.encode(batch)
        in_runtime = milliseconds_since(started)
        by_text = iter(np.split(states, batch.starts[1:]))
        for call, indices in taken.items():
            rows = np.stack([call.pool(next(by_text)) for _ in indices])
            call.parts.put(Part(indices=indices, rows=rows, in_runtime=in_runtime))
