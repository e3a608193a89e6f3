"""Brings a slot to the longest start of a query that any cache holds, so that only the rest is computed."""

from infermux.engine.common_prefix import common_prefix
from infermux.engine.worker import snapshots
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.prefixes import PrefixCache
from infermux.engine.worker.queries import Query


def align(query: Query, caches: Caches, prefixes: PrefixCache) -> None:
    """Afterwards `query` is answered, or its slot holds a start of its ids that ends before its rows."""
    slot = query.slot
    caches.touch(slot)
    is_long = max(len(query.ids), query.horizon) > caches.long_context_after
    if slot.is_long != is_long:
        caches.release(slot)
        slot.is_long = is_long
    if slot.source is not query.ids:
        _realign(query, caches, prefixes)
    if query.reused is None:
        query.reused = min(len(slot.ids), len(query.ids))


def _realign(query: Query, caches: Caches, prefixes: PrefixCache) -> None:
    slot, info = query.slot, caches.info
    seen_before = prefixes.lend(query) if query.is_prompt or slot.cache is None else 0
    shared = common_prefix(slot.ids, query.ids)
    if query.rows == 1 and slot.prompt_logits is not None and shared == len(query.ids) == slot.prompt_length:
        query.logits = slot.prompt_logits
        return
    caches.truncate(slot, min(shared, len(query.ids) - query.rows))
    if info.prefill_from_zero:
        # One step from position zero may get further than the cache is, with a single token after it.
        if min(len(query.ids), info.max_step_tokens or len(query.ids)) > len(slot.ids) + 1:
            caches.release(slot)
    elif query.bookmarks and caches.memory.snapshot_bytes:
        # Where two prompts have parted, a third is likely to.
        parting = min(max(shared, seen_before), len(query.ids) - query.rows)
        most = snapshots.most_lasting(caches.memory)
        slot.bookmarks = snapshots.choose_bookmarks(slot, [*query.bookmarks, parting], most)
    slot.source = query.ids
