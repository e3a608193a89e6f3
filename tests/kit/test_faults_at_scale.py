"""Faults that only real sizes bring out."""

import pytest

CAUGHT_BY = {
    "closing spoils the logits": "D11",
    "biases are dropped": "D12",
    "one bias is dropped": "D12",
    "epsilon is fixed": "D12",
    "a norm overflows float16": "D13",
    "token ids have 16 bits": "D14",
    "positions past 2,048 are lost": "D15",
    "only 32 rows are right": "D16",
    "a long fork loses a page": "D17",
    "rewinds are wrong at multiples of 64": "D18",
    "rows are mixed after a batch's eighth step": "D19",
    "rows are mixed past a batch's eighth sequence": "D19",
    "a full pool is found half-way": "D20",
    "pages are never freed": "D21",
    "memory is never freed": "D21",
    "a snapshot is no copy": "H10",
    "a snapshot lacks the rings": "H10",
}
#: What the message says, where that is more than a position.
TOLD = {
    "D12": "In a new cache, the first wrong position is 0",
    "D15": "the first wrong position is 2",
    "D18": "rewound to 4096",
    "D20": "tried again after CacheFullError",
}


def test_a_sound_backend_with_a_small_pool_rings_and_tight_limits_passes(conform):
    clauses, _ = conform("paged", "D", "H1", "H10")
    assert {entry["outcome"] for entry in clauses.values()} == {"passed"}
    assert clauses.keys() >= set(CAUGHT_BY.values())


@pytest.mark.parametrize(("fault", "clause"), CAUGHT_BY.items())
def test_each_is_caught_by_the_clause_that_names_it(conform, fault, clause):
    clauses, _ = conform("paged", clause, flags=["-x"], fault=fault, fails=True)
    assert clauses[clause]["outcome"] == "failed"
    assert any(words in clauses[clause]["detail"] for words in ("position", "no room", "grows", "changed"))
    assert TOLD.get(clause, "") in clauses[clause]["detail"]


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma3"])
def test_sessions_with_state_or_rings(conform, family):
    clauses, _ = conform("paged", "S", "P1", "P2", "F2", "K2", "E7", flags=["--family", family])
    assert {entry["outcome"] for entry in clauses.values()} == {"passed"}
