"""The rules of scheduling. These functions decide, and change nothing."""

from collections.abc import Sequence

import attrs

from infermux.contract.decoder import DecoderInfo
from infermux.contract.results import Feature
from infermux.engine.worker.jobs import RUN_AHEAD
from infermux.engine.worker.memory import Memory
from infermux.engine.worker.queries import Query

# The most tokens of one prompt in a step while replies are running, which wait for that step.
_SHARED_PREFILL = 64
# A sequence starts only if all can then grow by this much, or it would be evicted straight away.
_HEADROOM_TOKENS = 16


@attrs.frozen
class Share:
    """One query's part of a step: its next `count` tokens."""

    query: Query
    count: int


def count_admitted(by_age: Sequence[Query], memory: Memory, most: int | None) -> int:
    """How many sequences may run: the oldest, as far as they fit together. The others wait.

    None overtakes an older one, and sequences only grow. So one that had to give way returns only when
    another has ended, and no more is computed again than was computed by those that ended.
    """
    claimed = 0
    for count, query in enumerate(by_age):
        claimed += memory.claim(len(query.ids))
        headroom = (count + 1) * _HEADROOM_TOKENS * memory.token_bytes if query.slot.cache is None else 0
        if count and (count == most or claimed + headroom > memory.budget):
            return count
    return len(by_age)


def run_ahead(claims: Sequence[Query]) -> int:
    """How many reports a job may be ahead of its reader while others wait for its room.

    Pausing at once would have it evicted, and replayed for every few tokens. This pays for the replay.
    """
    return max(RUN_AHEAD, max((len(query.slot.ids) for query in claims), default=0) // 2)


def share_step(in_turn: Sequence[Query], info: DecoderInfo, step_tokens: int) -> list[Share]:
    """Whose tokens go into the next `forward`. `in_turn` are admitted and aligned, longest unserved first."""
    is_replying = any(not query.is_prompt and query.missing <= _SHARED_PREFILL for query in in_turn)
    most_tokens = _SHARED_PREFILL if is_replying and not info.prefill_from_zero else step_tokens
    most_shares = info.max_sequences if Feature.BATCH in info.features else 1
    shares: list[Share] = []
    room = step_tokens
    for query in in_turn:
        if len(shares) == most_shares or not room:
            break
        if query.logits is None and (count := _chunk(query, min(room, most_tokens), info)):
            shares.append(Share(query, count))
            room -= count
    return shares


def bytes_added(shares: Sequence[Share], memory: Memory) -> int:
    new_caches = sum(share.query.slot.cache is None for share in shares)
    return new_caches * memory.cache_bytes(0) + sum(share.count for share in shares) * memory.token_bytes


def _chunk(query: Query, most: int, info: DecoderInfo) -> int:
    held, before_rows = len(query.slot.ids), query.missing - query.rows
    if info.prefill_from_zero and held:
        most = 1
    bookmark = next((length for length in query.slot.bookmarks if length > held), None)
    if bookmark is not None and bookmark - held <= before_rows:  # State can be had only between steps.
        most = min(most, bookmark - held)
    # The wanted rows must all be in the last step.
    return query.missing if query.missing <= most else min(most, before_rows)
