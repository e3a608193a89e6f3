import random

import pytest
from fuzz_targets import TARGETS, Choices


@pytest.mark.parametrize(
    ("name", "runs"), [("replies", 600), ("templates", 60), ("schemas", 600), ("settings", 2000)]
)
def test_seeded_inputs(name, runs):
    for seed in range(runs):
        TARGETS[name](Choices(random.Random(seed).randbytes(200)))
