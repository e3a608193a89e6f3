"""What all caches share, and the one for graphs that give each step's keys, values and states anew."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from infermux.plugin import Cache, CacheSpec, Step
from infermux_onnxruntime.decode.feeds import Array
from infermux_onnxruntime.decode.interface import Interface
from infermux_onnxruntime.devices.provider import Provider
from infermux_onnxruntime.runtime import ort

_SMALLEST_GROWTH = 128


def capacity_for(needed: int, max_tokens: int) -> int:
    # Attention's scratch memory grows with the capacity, so that follows the need.
    return min(max_tokens, needed + max(_SMALLEST_GROWTH, needed // 4))


class OnnxCache(Cache):
    def __init__(
        self,
        session: ort.InferenceSession,
        provider: Provider,
        interface: Interface,
        spec: CacheSpec,
        adapter_feeds: Mapping[str, Array],
    ) -> None:
        self.length = 0
        #: How many of its first tokens the rings no longer hold.
        self.dropped = 0
        self.spec = spec
        self._session = session
        self._provider = provider
        self._interface = interface
        self._tensors = interface.cache
        self._adapter_feeds = adapter_feeds

    def make_room(self, count: int) -> None:
        """Called before the inputs for `count` more tokens are made."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        """The logits of `count` more tokens."""

    def repeat(self, step: Step[Any]) -> Array | None:
        """The logits of `step`, if it is so like the last one that there is a shorter way to them."""
        return None

    def truncate(self, length: int) -> int:
        self.length = length
        return length


class ConcatenatingCache(OnnxCache):
    """Each step gives new tensors and leaves the old ones alone, so forks can share them."""

    _buffers: Sequence[Array] = ()
    _states: Sequence[Array] = ()

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        buffers = self._buffers or [np.zeros((1, t.heads, 0, t.head_size), t.dtype) for t in self._tensors]
        pasts = {
            tensor.past: np.ascontiguousarray(buffer[:, :, : self.length])
            for tensor, buffer in zip(self._tensors, buffers, strict=True)
        }
        states = self._states or [np.zeros((1, *s.shape), s.dtype) for s in self._interface.states]
        pasts |= {tensor.past: state for tensor, state in zip(self._interface.states, states, strict=True)}
        logits: Array
        logits, *presents = self._session.run(
            ["logits", *(t.present for t in self._interface.pasts)], {**feeds, **self._adapter_feeds, **pasts}
        )
        self._buffers, self._states = presents[: len(buffers)], presents[len(buffers) :]
        self.length += count
        return logits

    def fork(self) -> Self:
        return copy.copy(self)

    def snapshot(self) -> Sequence[Array]:
        return self._states

    def restore(self, snapshot: Sequence[Array], length: int) -> None:
        self._states, self.length = snapshot, length

    def close(self) -> None:
        self._buffers = self._states = ()
