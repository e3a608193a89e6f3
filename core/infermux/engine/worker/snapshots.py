"""Chooses the snapshots that a sequence with recurrent state keeps. It can be rewound only to those.

Lasting ones stand at bookmarks, such as the start of a turn. A few more trail a reply as it grows, for a
wrong draft, a stop string or a cancel. A cache with rings alone can undo those itself, so it has only a few
lasting ones.
"""

from collections.abc import Iterable

from infermux.engine.worker.memory import Memory
from infermux.engine.worker.queries import Query, Slot, Snapshot

# Replaying this many tokens is cheaper than keeping another snapshot.
_SPACING = 32
_MOST_TRAILING = 3
_MOST_LASTING = 64
# The system prompt, the latest prompt, and where two prompts parted. More would undo what rings save.
_MOST_OF_RINGS = 3
# One sequence's lasting snapshots take at most this part of the budget.
_BUDGET_SHARE = 4


def most_lasting(memory: Memory) -> int:
    most = _MOST_LASTING if memory.is_recurrent else _MOST_OF_RINGS
    return max(1, min(most, memory.budget // _BUDGET_SHARE // memory.snapshot_bytes))


def choose_bookmarks(slot: Slot, wanted: Iterable[int], most: int) -> list[int]:
    """About `most` of the lengths that the slot has not passed, and that are worth a snapshot."""
    ahead = sorted(length for length in wanted if length >= len(slot.ids))
    start = max((snapshot.length for snapshot in slot.snapshots if snapshot.is_lasting), default=0)
    chosen = _spaced(ahead, start, _SPACING)
    if len(chosen) <= most:
        return chosen
    return [*_spaced(chosen[:-1], start, (chosen[-1] - start) // most), chosen[-1]]


def next_due(slot: Slot) -> int:
    """The length at which a growing reply takes its next snapshot."""
    return (slot.snapshots[-1].length if slot.snapshots else 0) + _SPACING


def is_due(query: Query, count: int, memory: Memory) -> bool:
    """Whether to take a snapshot before a step of `count` tokens."""
    slot, held = query.slot, len(query.slot.ids)
    if not held:
        return False
    latest = slot.snapshots[-1] if slot.snapshots and slot.snapshots[-1].length == held else None
    if held in slot.bookmarks:
        return latest is None or not latest.is_lasting
    continues_reply = memory.is_recurrent and not query.is_prompt and count == query.missing
    return latest is None and continues_reply and (query.rows > 1 or held >= next_due(slot))


def with_snapshot(slot: Slot, state: object, most: int) -> list[Snapshot]:
    """The slot's snapshots with one of its present `state`, and without those that this makes needless."""
    held = len(slot.ids)
    new = Snapshot(held, state, is_lasting=held in slot.bookmarks)
    lasting = [old for old in slot.snapshots if old.is_lasting]
    if new.is_lasting:
        kept = [*lasting, new]
        return without_least_useful(kept) if len(kept) > most else kept
    trailing = [old for old in slot.snapshots if not old.is_lasting]
    if len(trailing) > 1 and held - trailing[-2].length <= _SPACING:
        trailing.pop()
    return [*lasting, *trailing[1 - _MOST_TRAILING :], new]


def without_least_useful(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Drops the one that saves the shortest replay. The latest stays, and the first is the last to go."""
    lengths = [0, *(snapshot.length for snapshot in snapshots)]
    at = min(range(1, len(snapshots) - 1) or [0], key=lambda at: lengths[at + 1] - lengths[at])
    return snapshots[:at] + snapshots[at + 1 :]


def _spaced(lengths: Iterable[int], start: int, spacing: int) -> list[int]:
    kept = [start]
    for length in lengths:
        if length - kept[-1] > spacing:
            kept.append(length)
    return kept[1:]
