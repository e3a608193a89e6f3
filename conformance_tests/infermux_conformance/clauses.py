"""Ties a test to its clause of the contract. The test's docstring is the clause's text."""

import pytest

#: A need besides the features: the engine is a `DecoderEngine`.
DECODER = "decoder"
NOT_APPLICABLE = "not applicable"


def clause(number, *needs):
    """The clause applies only to a backend that declares all of `needs`."""
    return pytest.mark.infermux_clause(number, *needs)


def not_applicable(reason):
    """The one way not to run a clause. Any other skip counts as a failure."""
    pytest.skip(f"{NOT_APPLICABLE}: {reason}")
