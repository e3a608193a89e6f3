"""The small contract that a runtime fulfils. One worker thread makes every one of these calls."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import attrs

from infermux.contract.errors import UnsupportedFeatureError
from infermux.contract.protocols import Floats
from infermux.contract.results import Feature


@attrs.frozen(kw_only=True)
class DecoderInfo:
    """The features and limits of a loaded model on its device. The toolkit works within them."""

    #: The width of a row of logits.
    vocab_size: int
    #: The weights' real type, spelt as the `weights` setting is.
    weights: str
    #: What a cache grows by. It is 0 if every layer is recurrent or keeps a ring.
    cache_bytes_per_token: int
    #: Of the keys and values, spelt as the `kv_cache_type` setting is. Without it, that setting is refused.
    cache_type: str | None = None
    #: What each cache holds besides, whatever its length, and that no snapshot copies.
    fixed_cache_bytes: int = 0
    #: The size of one sequence's recurrent state, which sums up all its tokens and so cannot be truncated.
    #: If there is any, `Feature.REWIND` stands for `Cache.snapshot` and `Cache.restore`, not for `truncate`.
    state_bytes: int = 0
    #: The size of one sequence's rings, in which sliding-window layers keep only their latest tokens.
    #: `truncate` then reaches back to `Cache.min_length`, and `Feature.REWIND` stands for snapshots as well.
    ring_bytes: int = 0
    features: Collection[Feature] = ()
    #: The most tokens that one cache can hold, where that is less than the model's window.
    capacity: int | None = None
    #: The most tokens in one `forward`, over all its steps, and the number that suits it best.
    max_step_tokens: int | None = None
    preferred_step_tokens: int = 256
    #: The most steps in one `forward` under `Feature.BATCH`. Without that feature there is one.
    max_sequences: int = 64
    #: Only an empty cache can take several tokens in a step, as on NPUs.
    prefill_from_zero: bool = False


@attrs.frozen(kw_only=True, eq=False)
class Adapter:
    """A LoRA adapter. Sessions that use the same files share one object."""

    #: Changes whenever the weights do.
    digest: str
    #: `down` `[rank, inputs]` and `up` `[outputs, rank]`, scaled and padded, for every `Linear` that has a
    #: `lora_rank`, by the name of its weight.
    matrices: Mapping[str, tuple[Floats, Floats]] = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class CacheSpec:
    """What a new cache is for."""

    #: It will never be asked to hold more.
    max_tokens: int
    #: Set only under `Feature.LORA`. It holds for the life of the cache and of its forks.
    adapter: Adapter | None = None
    #: Use `Attention.long_rope_frequencies`. When a sequence outgrows the short ones, the toolkit replays it.
    long_context: bool = False


class Cache(ABC):
    """The keys and values of one sequence, and its recurrent state."""

    @property
    def min_length(self) -> int:
        """With `ring_bytes`, the least that `truncate` can keep now: the rings have lost what less needs.

        Keep 64 tokens more than the window, so that a wrong draft or a cancel costs no replay.
        """
        return 0

    def fork(self) -> Self:
        """An independent copy. Called only under `Feature.FORK`; may raise `CacheFullError`."""
        raise UnsupportedFeatureError(f"{type(self).__name__} declares 'fork' but does not define it.")

    def truncate(self, length: int) -> int:
        """Keep at most `length` tokens, and say how many. Called only under `Feature.REWIND`."""
        raise UnsupportedFeatureError(f"{type(self).__name__} declares 'rewind' but has no truncate.")

    def snapshot(self) -> object:
        """A copy of the recurrent state and the rings alone, which later steps leave as it is.

        Called only under `Feature.REWIND`, with `state_bytes` or `ring_bytes`, on a cache that holds tokens.
        It is freed when dropped.
        """
        raise UnsupportedFeatureError(f"{type(self).__name__} has state and 'rewind', but no snapshot.")

    def restore(self, snapshot: Any, length: int) -> None:
        """Keep the first `length` tokens, and copy back the state that `snapshot` took after them.

        A snapshot may be restored many times, also into forks, and after its own cache has closed.
        """
        raise UnsupportedFeatureError(f"{type(self).__name__} has state and 'rewind', but no restore.")

    @abstractmethod
    def close(self) -> None:
        """Give the memory back."""


CacheT = TypeVar("CacheT", bound=Cache)


@attrs.frozen(kw_only=True)
class Embeddings:
    """Rows that replace the embeddings of some of a step's tokens."""

    #: Ascending indices into the step's tokens.
    positions: Sequence[int]
    #: `[len(positions), hidden size]`.
    rows: Floats


@attrs.frozen(kw_only=True)
class Step(Generic[CacheT]):
    """Tokens to append to a cache."""

    cache: CacheT
    tokens: Sequence[int]
    #: How many trailing tokens' logits are wanted: 0 or 1, or more under `Feature.MULTI_ROW_LOGITS`.
    logit_rows: int
    #: Set only under `Feature.INPUT_EMBEDDINGS`.
    embeddings: Embeddings | None = None


class Decoder(ABC, Generic[CacheT]):
    """A language model on one runtime: tokens in, logits out."""

    info: DecoderInfo

    @abstractmethod
    def new_cache(self, spec: CacheSpec) -> CacheT:
        """An empty cache. It may raise `CacheFullError`, as `forward` may."""

    @abstractmethod
    def forward(self, steps: Sequence[Step[CacheT]]) -> Sequence[Floats]:
        """Run one step a cache, and give `[logit_rows, vocab_size]` for each.

        The logits must stay as they are until the next `forward`, whatever happens to the caches meanwhile.
        `CacheFullError` must come before anything changes: the toolkit then evicts a cache and retries.
        After any other error it drops the steps' caches.
        """

    @abstractmethod
    def close(self) -> None:
        """Free the model. Every cache has been closed."""
