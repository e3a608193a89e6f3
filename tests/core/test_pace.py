"""How far speculation guesses, on made-up step times."""

import pytest

from infermux.engine.generation.pace import Pace


def lengths(steps, *, right, plain_seconds=1.0, draft_seconds=1.2):
    """How far each step guesses, after one plain step, if only a draft's first `right` tokens are right."""
    pace, guessed = Pace(4), []
    pace.record(drafted=0, accepted=0, seconds=plain_seconds)
    for _ in range(steps):
        length = pace.length
        guessed.append(length)
        pace.record(drafted=length, accepted=min(length, right), seconds=draft_seconds if length else 1.0)
    return guessed


def test_right_guesses_never_pause():
    assert lengths(10, right=4, draft_seconds=100) == [4] * 10


@pytest.mark.parametrize("plain_seconds", [1.0, 1000.0], ids=["steady", "after a stall"])
def test_wrong_guesses_pause_for_longer_each_time_up_to_a_limit(plain_seconds):
    guessed = lengths(110, right=0, plain_seconds=plain_seconds)
    assert [step for step, length in enumerate(guessed) if length] == [0, 2, 5, 10, 19, 36, 69, 102]


def test_partly_right_guesses_pause_only_if_they_cost_more_than_they_save():
    assert lengths(5, right=1, draft_seconds=1.5) == [4, 2, 2, 2, 2]
    assert lengths(5, right=1, draft_seconds=2.5) == [4, 0, 2, 0, 0]
